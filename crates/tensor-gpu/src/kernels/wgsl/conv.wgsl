fn run(id: u32) {
    let pixel = vec2(id / p.out_n2 % p.out_n1, id % p.out_n2);
    let channel = id / p.out_n2 / p.out_n1 % p.out_n0;
    let image = x_place(id / p.out_n2 / p.out_n1 / p.out_n0) + channel / p.filters * p.weight_n0 * p.x_s0;
    var sum = $T();
    for (var tap = 0u; tap < p.weight_n1 * p.weight_n2; tap++) {
        let shift = vec2(tap / p.weight_n2, tap % p.weight_n2);
        // A place in the padding before the image wraps to one far behind it.
        let at = pixel * vec2(p.stride_y, p.stride_x) + shift * vec2(p.dilation_y, p.dilation_x) - vec2(p.padding_y, p.padding_x);
        if at.x >= p.x_n1 || at.y >= p.x_n2 { continue; }
        let starts = vec2(image + at.x * p.x_s1 + at.y * p.x_s2, weight_place(channel) + shift.x * p.weight_s1 + shift.y * p.weight_s2);
        for (var c = 0u; c < p.weight_n0; c++) {
            sum += x_get(starts.x + c * p.x_s0) * weight_get(starts.y + c * p.weight_s0);
        }
    }
    ?bias sum += bias_at(channel);
    out_set(id, sum);
}
