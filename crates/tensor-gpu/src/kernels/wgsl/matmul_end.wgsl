// Writes one element of a matmul, with what is added to it.
fn finish(batch: u32, row: u32, column: u32, sum: $T) {
    if row >= p.out_n0 || column >= p.out_n1 { return; }
    var value = sum;
    ?first value = add_$T(value, first_get(first_place(batch) + row * p.first_s0 + column * p.first_s1));
    ?second value = add_$T(value, second_get(second_place(batch) + row * p.second_s0 + column * p.second_s1));
    out_set(out_place(batch) + row * p.out_s0 + column, value);
}
