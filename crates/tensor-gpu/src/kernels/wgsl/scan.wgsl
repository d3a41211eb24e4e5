// Sums one block of a row, and writes its total or each of its running sums.
fn run(id: u32) {
    let block = id % p.blocks;
    let start = id / p.blocks * p.len + block * RUN;
    var total = $T();
    ?before if block > 0u { total = before_at(id - 1u); }
    for (var i = 0u; i < min(RUN, p.len - block * RUN); i++) {
        total = add_$T(total, $WIDEN(x_at(start + i)));
        if TOTALS == 0u { out_set(start + i, total); }
    }
    if TOTALS == 1u { out_set(id, total); }
}
