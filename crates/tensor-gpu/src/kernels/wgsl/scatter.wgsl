fn replace_$T(held: $T, given: $T) -> $T { return given; }

fn run(row: u32) {
    let starts = vec3(out_place(row), index_place(row), x_place(row));
    for (var i = 0u; i < p.x_n0; i++) {
        let at = starts.x + checked(p.flag, long_of_$I(index_get(starts.y + i * p.index_s0)), p.size) * p.stride;
        out_set(at, $JOIN_$T(out_get(at), x_get(starts.z + i * p.x_s0)));
    }
}
