// A thread sums a tile of ROWS by four in registers, four steps of the inner dimension at a time.
// A workgroup has TILES of them side by side, each shared by LANES threads.
const TILES = GROUP / LANES;
var<workgroup> partial: array<vec4<f32>, GROUP>;

// Four steps of the four columns that start `at`, with one vector for each step.
fn block_of_b(at: vec4<u32>) -> mat4x4<f32> {
    let s = p.b_s0;
    if ALONG_N == 1u {
        return mat4x4(b_four(at.x, 1u), b_four(at.x + s, 1u), b_four(at.x + 2u * s, 1u), b_four(at.x + 3u * s, 1u));
    }
    return transpose(mat4x4(b_four(at.x, s), b_four(at.y, s), b_four(at.z, s), b_four(at.w, s)));
}

fn finish_row(batch: u32, row: u32, column: u32, lane: u32, slot: u32, sum: vec4<f32>) {
    var total = sum;
    if LANES > 1u {
        partial[slot] = sum;
        workgroupBarrier();
        for (var i = 1u; lane == 0u && i < LANES; i++) { total += partial[slot + i]; }
        workgroupBarrier();
    }
    for (var i = 0u; lane == 0u && i < 4u; i++) { finish(batch, row, column + i, total[i]); }
}

fn run(id: u32) {
    // Neighbouring threads read neighbouring elements of b.
    let lane = select(id % LANES, id % GROUP / TILES, ALONG_N == 1u);
    let tile = select(id % GROUP / LANES, id % TILES, ALONG_N == 1u);
    let groups = vec2((p.out_n0 + ROWS - 1u) / ROWS, (p.out_n1 + 4u * TILES - 1u) / (4u * TILES));
    let row = id / GROUP % groups.x * ROWS;
    let column = (id / GROUP / groups.x % groups.y * TILES + tile) * 4u;
    let batch = id / GROUP / groups.x / groups.y;

    // Past the edge, a thread reads the last row or tile again, and writes nothing.
    let first = min(column, (p.out_n1 - 1u) & ~3u);
    let columns = b_place(batch) + min(first + vec4(0u, 1u, 2u, 3u), vec4(p.out_n1 - 1u)) * p.b_s1;
    let matrix = a_place(batch);
    let row$R = matrix + min(row + $Ru, p.out_n0 - 1u) * p.a_s0;
    var sum$R = vec4<f32>();
    for (var k = 4u * lane; k + 4u <= p.a_n1; k += 4u * LANES) {
        let block = block_of_b(columns + k * p.b_s0);
        sum$R += block * a_four(row$R + k * p.a_s1, p.a_s1);
    }
    for (var k = (p.a_n1 & ~3u) + lane; k < p.a_n1; k += LANES) {
        let at = columns + k * p.b_s0;
        let values = vec4(b_get(at.x), b_get(at.y), b_get(at.z), b_get(at.w));
        sum$R += values * a_get(row$R + k * p.a_s1);
    }
    finish_row(batch, row + $Ru, column, lane, tile * LANES + lane, sum$R);
}
