// Finds the first among every `parts`th entry of a row.
fn run(id: u32) {
    let start = x_place(id / p.parts);
    let first = id / p.parts * p.len;
    var best = entry(start, first, id % p.parts);
    for (var i = id % p.parts + p.parts; i < p.len; i += p.parts) {
        let other = entry(start, first, i);
        if precedes(other, best) { best = other; }
    }
    out_set(id, long(best.place, 0u));
}
