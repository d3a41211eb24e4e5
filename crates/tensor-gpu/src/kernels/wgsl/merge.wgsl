// An entry's place in a merged run is its place in its own, plus how many of the other precede it.
fn run(id: u32) {
    let i = id % p.x_n0;
    let start = x_place(id / p.x_n0);
    let own = entry(start, id - i, i);
    let other = min(((i / p.run) ^ 1u) * p.run, p.x_n0);
    var low = other;
    var high = min(other + p.run, p.x_n0);
    while low < high {
        let middle = low + (high - low) / 2u;
        if precedes(entry(start, id - i, middle), own) { low = middle + 1u; } else { high = middle; }
    }
    out_set(id - i + ((i / p.run) & ~1u) * p.run + i % p.run + low - other, long(own.place, 0u));
}
