"""Issues matrix instructions: `sync` those that finish in turn, `wgmma` and `tcgen05` those that run on their own."""
