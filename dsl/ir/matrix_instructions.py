"""The instructions that multiply matrices and decode their operands, in the form of `instructions`' table."""

TABLE = {
    "wgmma": "acc <- acc, a, b; n, dtype, b_dtype, a_registers, a_transposed, b_transposed, overwrite. a is 4 words or "
    "a descriptor. With overwrite, what acc held is ignored. Here and below, bytes add up in i32, which wraps",
    "wgmma_fence": "<-",
    "wgmma_commit": "<-",
    "wgmma_wait": "<-; pending",
    "tcgen05_mma": "<- address, a, b, instruction, adds, *scales; kind, block, pair. Descriptors and tensor memory "
    "addresses. kind is PTX's, and block is that of its scales, or False",
    "mfma": "acc <- acc, a, b, *scales; k, dtype, b_dtype, scale, block. 16 x 16 x k. Unless scale is False, "
    "a and b each have a word whose low byte is the lane's scale",
    "wmma": "acc <- acc, a, b, *scales; k, dtype, b_dtype, scale, block. Each operand's scales are "
    "k / block bytes, in words",
    "mma_sync": "acc <- acc, a, b, *scales; k, dtype, b_dtype, scale, block. 16 x 8 x k. Each operand's scales are the "
    "low k / block bytes of a word",
    "spread_scale": "word <- word; scale, dtype. The scale in the low bits, in the form that `decode` takes",
    "spread_codes": "words <- word; element, total. A word of codes, as the four that `dot_codes` takes",
    "dot_codes": "word <- word, word, words; element, total. Adds the codes' dot product. See `CodeDot`",
    "decode": "words <- word, word; element, dtype, scale. Of codes and their scale. See `hardware.Decoder`",
    "spread_zero": "word <- word; element, dtype. A zero point, in the form that `center` takes",
    "decode_reduced": "words <- word, word; element, dtype, scale. The same, with the decoder's reduced gain",
    "center": "words <- word, word; element, dtype. Integer codes less their zero point, as `decode` orders them",
}
