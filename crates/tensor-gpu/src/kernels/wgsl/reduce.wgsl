// Folds every `parts`th element of a row.
fn run(id: u32) {
    let row = select(id / p.parts, id % p.rows, p.across == 1u);
    let part = select(id % p.parts, id / p.rows, p.across == 1u);
    var total = $WIDEN(x_at(row * p.len + part));
    for (var i = part + p.parts; i < p.len; i += p.parts) {
        total = $JOIN_$T(total, $WIDEN(x_at(row * p.len + i)));
    }
    ?count total /= count();
    out_set(row * p.parts + part, total);
}
