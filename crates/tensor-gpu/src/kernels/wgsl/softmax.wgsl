fn run(id: u32) {
    let thread = id % GROUP;
    let start = x_place(id / GROUP);
    var top = -infinity_$T();
    for (var i = thread; i < p.x_n0; i += GROUP) { top = maximum_$T(top, x_get(start + i * p.x_s0)); }
    top = across(thread, top, true);
    var total = $T();
    for (var i = thread; i < p.x_n0; i += GROUP) { total += exp_$T(x_get(start + i * p.x_s0) - top); }
    total = across(thread, total, false);
    let log_total = log_$T(total);
    for (var i = thread; i < p.x_n0; i += GROUP) {
        let below = opaque_$T(x_get(start + i * p.x_s0) - top);
        out_set(id / GROUP * p.x_n0 + i, select(exp_$T(below) / total, below - log_total, LOG == 1u));
    }
}
