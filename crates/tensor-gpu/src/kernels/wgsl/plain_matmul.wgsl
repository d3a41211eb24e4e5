fn run(id: u32) {
    let column = id % p.out_n1;
    let row = id / p.out_n1 % p.out_n0;
    let batch = id / p.out_n1 / p.out_n0;
    let starts = vec2(a_place(batch) + row * p.a_s0, b_place(batch) + column * p.b_s1);
    var sum = $T();
    for (var k = 0u; k < p.a_n1; k++) {
        sum = add_$T(sum, mul_$T(a_get(starts.x + k * p.a_s1), b_get(starts.y + k * p.b_s0)));
    }
    finish(batch, row, column, sum);
}
