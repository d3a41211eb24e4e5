fn run(id: u32) {
    let thread = id % GROUP;
    let start = x_place(id / GROUP);
    var mean = $T();
    if CENTRED == 1u {
        for (var i = thread; i < p.x_n0; i += GROUP) { mean += x_get(start + i * p.x_s0); }
        mean = across(thread, mean, false) / $T(p.x_n0);
    }
    var squares = $T();
    for (var i = thread; i < p.x_n0; i += GROUP) {
        let value = x_get(start + i * p.x_s0) - mean;
        squares += value * value;
    }
    let scale = rsqrt_$T(across(thread, squares, false) / $T(p.x_n0) + eps());
    for (var i = thread; i < p.x_n0; i += GROUP) {
        var value = (x_get(start + i * p.x_s0) - mean) * scale * weight_at(i);
        ?bias value += bias_at(i);
        out_set(id / GROUP * p.x_n0 + i, value);
    }
}
