// Whether a later token, of this sequence or a later one, goes to the same slot. Only a table that
// names a block twice can make it so.
fn is_overwritten(sequence: u32, token: u32, slot: vec2<u32>) -> bool {
    ?table for (var other = sequence; other < p.batch; other++) {
    ?table     let first = position_of(other);
    ?table     let later = select(first, token + 1u, other == sequence);
    ?table     let end = first + p.x_n1;
    ?table     for (var i = later / p.block_len; i * p.block_len < end; i++) {
    ?table         let rival = i * p.block_len + slot.y;
    ?table         if rival >= later && rival < end && block_at(other * p.width + i) == slot.x { return true; }
    ?table     }
    ?table }
    return false;
}

// A thread writes one column of one token, for every head.
fn run(id: u32) {
    check_table(id);
    let each = p.threads / p.batch;
    let sequence = id / each;
    let first = position_of(sequence);
    if p.x_n1 == 0u { return; }
    let row = id % each / p.x_n2;
    let column = id % p.x_n2;
    let slot = slot_of(sequence, first + row);
    if is_overwritten(sequence, first + row, slot) { return; }
    let read_at = x_place(sequence) + row * p.x_s1 + column * p.x_s2;
    let write_at = out_place(slot.x) + slot.y * p.out_s1 + column * p.out_s2;
    for (var head = 0u; head < p.x_n0; head++) {
        out_set(write_at + head * p.out_s0, x_get(read_at + head * p.x_s0));
    }
}
