// A thread sums a tile of ROWS by SPANS vectors in registers, four steps of the inner dimension at a
// time. A workgroup has TILES of them side by side, each shared by THREADS threads.
const TILES = GROUP / THREADS;
const SPAN = 4u * TILES;
var<workgroup> partial: array<vec4<f32>, GROUP>;

// Four steps of the four columns that start `at`, with one vector for each step.
fn block_of_b(at: vec4<u32>) -> mat4x4<f32> {
    let s = p.b_s0;
    if ALONG_N == 1u {
        return mat4x4(b_four(at.x, 1u), b_four(at.x + s, 1u), b_four(at.x + 2u * s, 1u), b_four(at.x + 3u * s, 1u));
    }
    return transpose(mat4x4(b_four(at.x, s), b_four(at.y, s), b_four(at.z, s), b_four(at.w, s)));
}

fn finish_row(batch: u32, row: u32, column: u32, thread: u32, slot: u32, sum: vec4<f32>) {
    var total = sum;
    if THREADS > 1u {
        partial[slot] = sum;
        workgroupBarrier();
        for (var i = 1u; thread == 0u && i < THREADS; i++) { total += partial[slot + i]; }
        workgroupBarrier();
    }
    for (var i = 0u; thread == 0u && i < 4u; i++) { finish(batch, row, column + i, total[i]); }
}

fn run(id: u32) {
    // Neighbouring threads read neighbouring elements of b.
    let thread = select(id % THREADS, id % GROUP / TILES, ALONG_N == 1u);
    let tile = select(id % GROUP / THREADS, id % TILES, ALONG_N == 1u);
    let groups = vec2((p.out_n0 + ROWS - 1u) / ROWS, (p.out_n1 + SPANS * SPAN - 1u) / (SPANS * SPAN));
    let row = id / GROUP % groups.x * ROWS;
    let column = id / GROUP / groups.x % groups.y * SPANS * SPAN + tile * 4u;
    let batch = id / GROUP / groups.x / groups.y;

    // Past the edge, a thread reads the last row or vector again, and writes nothing.
    let starts = vec2(a_place(batch), b_place(batch));
    let first$C = min(column + $Cu * SPAN, (p.out_n1 - 1u) & ~3u);
    let columns$C = starts.y + min(first$C + vec4(0u, 1u, 2u, 3u), vec4(p.out_n1 - 1u)) * p.b_s1;
    let row$R = starts.x + min(row + $Ru, p.out_n0 - 1u) * p.a_s0;
    var sum$R_$C = vec4<f32>();
    for (var k = 4u * thread; k + 4u <= p.a_n1; k += 4u * THREADS) {
        let block$C = block_of_b(columns$C + k * p.b_s0);
        let left$R = a_four(row$R + k * p.a_s1, p.a_s1);
        sum$R_$C += block$C * left$R;
    }
    for (var k = (p.a_n1 & ~3u) + thread; k < p.a_n1; k += THREADS) {
        let at$C = columns$C + k * p.b_s0;
        let values$C = vec4(b_get(at$C.x), b_get(at$C.y), b_get(at$C.z), b_get(at$C.w));
        let left$R = a_get(row$R + k * p.a_s1);
        sum$R_$C += values$C * left$R;
    }
    var sums: array<vec4<f32>, ROWS * SPANS>;
    sums[$Ru * SPANS + $Cu] = sum$R_$C;
    for (var i = 0u; i < ROWS * SPANS; i++) {
        finish_row(batch, row + i / SPANS, column + i % SPANS * SPAN, thread, tile * THREADS + thread, sums[i]);
    }
}
