// Where part `i` of `parts` begins and ends in `size`.
fn share(i: u32, parts: u32, size: u32) -> vec2<u32> {
    let end = add_long(mul_wide(i + 1u, size), long(parts - 1u, 0u));
    return vec2(floor_divide_long(mul_wide(i, size), long(parts, 0u)).x, floor_divide_long(end, long(parts, 0u)).x);
}

fn slid(start: u32, window: u32, padding: u32, size: u32) -> vec2<u32> {
    return vec2(max(start, padding) - padding, min(start + window - padding, size));
}

fn run(id: u32) {
    let pixel = vec2(id / p.out_n1 % p.out_n0, id % p.out_n1);
    var rows = share(pixel.x, p.out_n0, p.x_n0);
    var columns = share(pixel.y, p.out_n1, p.x_n1);
    var area = $T(rows.y - rows.x) * $T(columns.y - columns.x);
    ?size_y rows = slid(pixel.x * p.stride_y, p.size_y, p.padding_y, p.x_n0);
    ?size_y columns = slid(pixel.y * p.stride_x, p.size_x, p.padding_x, p.x_n1);
    ?size_y area = $T(p.size_y) * $T(p.size_x);
    let plane = x_place(id / p.out_n1 / p.out_n0);
    var top = -infinity_$T();
    var sum = $T();
    for (var row = rows.x; row < rows.y; row++) {
        for (var column = columns.x; column < columns.y; column++) {
            let value = x_get(plane + row * p.x_s0 + column * p.x_s1);
            top = maximum_$T(top, value);
            sum += value;
        }
    }
    out_set(id, select(sum / area, top, LARGEST == 1u));
}
