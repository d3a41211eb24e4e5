// What one output takes along one dimension, as `Window::taps` has it.
struct Taps { start: u32, apart: u32, count: u32, divisor: u32 }

// Part `i` of `parts`.
fn adaptive(i: u32, parts: u32, len: u32) -> Taps {
    let start = floor_divide_long(mul_wide(i, len), long(parts, 0u)).x;
    let end = floor_divide_long(add_long(mul_wide(i + 1u, len), long(parts - 1u, 0u)), long(parts, 0u)).x;
    return Taps(start, 1u, end - start, end - start);
}

// `origin` counts from the start of the padding.
fn sliding(origin: u32, size: u32, padding: u32, dilation: u32, len: u32, count_padding: u32) -> Taps {
    // How many taps lie before the input, before its end, and before the padding's end.
    let ends = vec3(padding, padding + len, 2u * padding + len);
    let before = min((max(ends, vec3(origin)) - origin + dilation - 1u) / dilation, vec3(size));
    let count = before.y - before.x;
    return Taps(origin + before.x * dilation - padding, dilation, count, select(count, before.z, count_padding == 1u));
}

fn run(id: u32) {
    let pixel = vec2(id / p.out_n1 % p.out_n0, id % p.out_n1);
    var rows = adaptive(pixel.x, p.out_n0, p.x_n0);
    var columns = adaptive(pixel.y, p.out_n1, p.x_n1);
    ?size_y rows = sliding(pixel.x * p.stride_y, p.size_y, p.padding_y, p.dilation_y, p.x_n0, p.count_padding);
    ?size_x columns = sliding(pixel.y * p.stride_x, p.size_x, p.padding_x, p.dilation_x, p.x_n1, p.count_padding);
    let plane = x_place(id / p.out_n1 / p.out_n0);
    var top = -infinity_$T();
    var sum = $T();
    for (var i = 0u; i < rows.count; i++) {
        let row = plane + (rows.start + i * rows.apart) * p.x_s0;
        for (var j = 0u; j < columns.count; j++) {
            let value = x_get(row + (columns.start + j * columns.apart) * p.x_s1);
            top = maximum_$T(top, value);
            sum += value;
        }
    }
    out_set(id, select(sum / ($T(rows.divisor) * $T(columns.divisor)), top, LARGEST == 1u));
}
