// Part of machine.cpp: number formats, and the instructions that work within a lane.

static float from_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }

// The value of a finite float with that many bits of mantissa and that bias, less its sign.
static float magnitude(unsigned code, int mantissa_bits, int bias) {
    int exponent = code >> mantissa_bits, mantissa = code & ((1 << mantissa_bits) - 1);
    float unit = from_bits((127 + (exponent ? exponent : 1) - bias - mantissa_bits) << 23);
    return (exponent ? mantissa + (1 << mantissa_bits) : mantissa) * unit;
}

// The code of the magnitude nearest to `size`, or the even one of two. The codes from 0 to `last` are searched.
static unsigned nearest(float size, int mantissa_bits, int bias, unsigned last) {
    unsigned low = 0, high = last;
    while (high - low > 1) {
        unsigned middle = (low + high) / 2;
        (magnitude(middle, mantissa_bits, bias) <= size ? low : high) = middle;
    }
    float tie = (magnitude(low, mantissa_bits, bias) + magnitude(high, mantissa_bits, bias)) / 2;
    return size < tie || (size == tie && low % 2 == 0) ? low : high;
}

static float from_f16(unsigned bits) {
    unsigned code = bits & 0x7FFF;
    float value = code < 0x7C00 ? magnitude(code, 10, 15) : code == 0x7C00 ? __builtin_inff() : __builtin_nanf("");
    return bits & 0x8000 ? -value : value;
}

float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

float from_e8m0(unsigned byte) { return byte == 255 ? __builtin_nanf("") : byte ? from_bits(byte << 23) : 0x1p-127f; }

// FP8 and BF8 are fnuz on gfx942: the bias is one more, and 0x80 is the only special value. Elsewhere they are OCP's:
// e4m3's only special value is NaN, and e5m2 is the top of an f16.
float from_code(Element element, unsigned bits) {
    if (element == I8) return (signed char)bits;
    if (element == U8) return bits;
    if (element == F16) return from_f16(bits);
    if (element == BF16) return from_bits(bits << 16);
    if (element == FP4) return (bits & 8 ? -1 : 1) * magnitude(bits & 7, 1, 1);
    float sign = bits & 0x80 ? -1 : 1;
    if (chip == 942 && (bits & 0xFF) == 0x80) return __builtin_nanf("");
    if (chip == 942) return sign * (element == FP8 ? magnitude(bits & 0x7F, 3, 8) : magnitude(bits & 0x7F, 2, 16));
    if (element == BF8) return from_f16(bits << 8 & 0xFF00);
    return (bits & 0x7F) == 0x7F ? __builtin_nanf("") : sign * magnitude(bits & 0x7F, 3, 7);
}

// FP4 saturates, and takes NaN as zero. FP8 and BF8 overflow into the code after their largest, which is not finite.
unsigned to_code(Element element, float x) {
    float size = __builtin_fabsf(x);
    unsigned sign = __builtin_bit_cast(unsigned, x) >> 31;
    if (element == FP4) return x != x ? 0 : nearest(size, 1, 1, 7) | sign << 3;
    if (x != x) return chip == 942 ? 0x80 : 0xFF;
    if (chip != 942) return (element == FP8 ? nearest(size, 3, 7, 0x7F) : nearest(size, 2, 15, 0x7C)) | sign << 7;
    unsigned code = element == FP8 ? nearest(size, 3, 8, 0x80) : nearest(size, 2, 16, 0x80);
    return code ? code | sign << 7 : 0;
}

float exponent_of(float scale) { return from_e8m0(__builtin_bit_cast(unsigned, scale) >> 23 & 255); }

float unit_scale(unsigned scales) {
    if (scales != 0x7F7F7F7F) fail("converts with the scales %#x, but the instruction reads another lane's", scales);
    return 1;
}

// Selectors from 0 to 7 pick bytes, 8 to 11 copy the sign of each half word, 12 gives zeros and the others ones.
unsigned permute(unsigned high, unsigned low, unsigned selectors) {
    unsigned long bytes = Address(high) << 32 | low, result = 0;
    for (int i = 0; i < 4; ++i) {
        unsigned s = selectors >> 8 * i & 255;
        result |= (s < 8 ? bytes >> 8 * s & 255 : s < 12 ? (bytes >> (16 * (s - 8) + 15) & 1) * 255 : s == 12 ? 0 : 255) << 8 * i;
    }
    return result;
}

int dot4(int a, int b, int total) {
    for (int i = 0; i < 32; i += 8) total += (signed char)(a >> i) * (signed char)(b >> i);
    return total;
}

// With a NaN, the least of the others.
float median(float a, float b, float c) {
    if (a != a || b != b || c != c) return __builtin_fminf(__builtin_fminf(a, b), c);
    return __builtin_fmaxf(__builtin_fminf(a, b), __builtin_fminf(__builtin_fmaxf(a, b), c));
}

extern "C" {

// What the compiler's own library would supply, on a host with no instructions for 16-bit floats. Those
// travel in the low bits of a float's register; naming their own types here would make these call themselves.
float __extendhfsf2(float x) { return from_f16(__builtin_bit_cast(unsigned, x) & 0xFFFF); }

float __truncsfhf2(float x) {
    unsigned bits = __builtin_bit_cast(unsigned, x), code = bits & 0x7FFFFFFF;
    if (code > 0x7F800000) code = 0x7E00;
    else if (from_bits(code) >= 65520) code = 0x7C00;
    else if (from_bits(code) < 0x1p-14f) code = __builtin_rintf(from_bits(code) * 0x1p24f);
    else code = (code - (112 << 23) + 0xFFF + (code >> 13 & 1)) >> 13;
    return from_bits(code | (bits >> 16 & 0x8000));
}

float __truncsfbf2(float x) {
    unsigned bits = __builtin_bit_cast(unsigned, x);
    bits = x != x ? 0x7FC00000 : bits + 0x7FFF + (bits >> 16 & 1);
    return from_bits(bits >> 16);
}

}  // extern "C"
