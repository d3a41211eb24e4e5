// Rotates one pair.
fn run(id: u32) {
    let row = id / (p.x_n0 / 2u);
    let first = id % (p.x_n0 / 2u) * p.spacing;
    let a = x_get(x_place(row) + first * p.x_s0);
    let b = x_get(x_place(row) + (first + p.apart) * p.x_s0);
    let cosine = cosines_at(id);
    let sine = sines_at(id);
    out_set(row * p.x_n0 + first, a * cosine - b * sine);
    out_set(row * p.x_n0 + first + p.apart, b * cosine + a * sine);
}
