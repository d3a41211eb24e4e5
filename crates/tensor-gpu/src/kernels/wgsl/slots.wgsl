// Finds the tokens of each sequence in a cache, whose first dimension is sequences or blocks.

fn position_of(sequence: u32) -> u32 {
    var first = 0u;
    ?position first = checked(p.position_flag, long_of_$POSITION(position_at(sequence)), p.end);
    return first;
}

?table fn block_at(entry: u32) -> u32 { return checked(p.block_flag, long_of_$BLOCK(table_at(entry)), p.blocks); }

// The sequence or the block that holds a token, and the token's row in it.
fn slot_of(sequence: u32, token: u32) -> vec2<u32> {
    var slot = vec2(sequence, token);
    ?table slot = vec2(block_at(sequence * p.width + token / p.block_len), token % p.block_len);
    return slot;
}

// Each thread calls this, since an entry must name a block even if no token lies in it.
fn check_table(id: u32) {
    ?table for (var entry = id; entry < p.entries; entry += p.threads) { block_at(entry); }
}
