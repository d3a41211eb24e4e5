// THREADS threads share one row of the weight, and multiply it with ROWS rows of `a`.
const COLUMNS = GROUP / THREADS;
var<workgroup> partial: array<f32, GROUP>;

fn finish(row: u32, column: u32, slot: u32, sum: f32) {
    var total = sum;
    if THREADS > 1u {
        partial[slot] = sum;
        workgroupBarrier();
        for (var i = 1u; slot % THREADS == 0u && i < THREADS; i++) { total += partial[slot + i]; }
        workgroupBarrier();
    }
    if slot % THREADS == 0u && row < p.m && column < p.out_n0 { out_set(out_place(row) + column, total); }
}

fn run(id: u32) {
    let strips = (p.m + ROWS - 1u) / ROWS;
    let row = id / GROUP % strips * ROWS;
    let column = id / GROUP / strips * COLUMNS + id % GROUP / THREADS;
    // Past the edge, a thread reads the last row again, and writes nothing.
    let blocks = w_place(min(column, p.out_n0 - 1u));
    let start$R = a_place(min(row + $Ru, p.m - 1u));
    var sum$R = 0.0;
    for (var part = id % THREADS; part < p.a_n0 / 8u; part += THREADS) {
        let values = eight_of_$FORMAT(blocks + part / 4u * BYTES, part % 4u);
        let k = (part / 4u * 32u + part % 4u * 4u) * p.a_s0;
        sum$R += dot(values[0], a_four(start$R + k, p.a_s0)) + dot(values[1], a_four(start$R + k + 16u * p.a_s0, p.a_s0));
    }
    finish(row + $Ru, column, id % GROUP, sum$R);
}
