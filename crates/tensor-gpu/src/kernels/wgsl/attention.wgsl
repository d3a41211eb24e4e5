var<workgroup> weights: array<$T, GROUP>;

fn score_of(query: u32, key: u32) -> $T {
    var sums = vec4<$T>();
    var i = 0u;
    for (; i + 4u <= p.q_n1; i += 4u) {
        sums += q_four(query + i * p.q_s1, p.q_s1) * k_four(key + i * p.k_s1, p.k_s1);
    }
    for (; i < p.q_n1; i++) { sums.x += q_get(query + i * p.q_s1) * k_get(key + i * p.k_s1); }
    return (sums.x + sums.y + sums.z + sums.w) * scale();
}

// A workgroup takes one query through the keys, a block at a time. Each thread scores one key of
// the block, and then adds the block's values to its own few columns. Sums are kept relative to
// the highest score so far, and are scaled down when that rises.
fn run(id: u32) {
    let thread = id % GROUP;
    let row = id / GROUP / p.slabs;
    let head = row / p.q_n0;
    let query = row % p.q_n0;
    let first_column = id / GROUP % p.slabs * GROUP * ROWS + thread;
    let starts = vec3(q_place(head) + query * p.q_s0, k_place(head / p.sharing), v_place(head / p.sharing));
    var own = query;
    ?position own += checked(long_of_$I(position_at(0u)), p.end);
    let seen = select(p.k_n0, min(p.k_n0, own + 1u), p.causal == 1u);

    var top = -infinity_$T();
    var total = $T();
    var sum$R = $T();
    let column$R = min(first_column + $Ru * GROUP, p.v_n1 - 1u) * p.v_s1;
    for (var first = 0u; first < seen; first += GROUP) {
        let key = first + thread;
        var score = -infinity_$T();
        if key < seen {
            score = score_of(starts.x, starts.y + key * p.k_s0);
            ?allowed if allowed_get(allowed_place(row) + key * p.allowed_s0) == 0u { score = -infinity_$T(); }
            ?added score += added_get(added_place(row) + key * p.added_s0);
        }
        let highest = maximum_$T(top, across(thread, score, true));
        let base = select(highest, $T(), eq_$T(highest, -infinity_$T()));
        let kept = exp_$T(top - base);
        weights[thread] = exp_$T(score - base);
        workgroupBarrier();
        top = highest;
        total *= kept;
        sum$R *= kept;
        for (var i = 0u; i < min(GROUP, seen - first); i++) {
            let weight = weights[i];
            total += weight;
            sum$R += weight * v_get(starts.z + (first + i) * p.v_s0 + column$R);
        }
    }
    let at = out_place(head) + query * p.out_s0 + first_column;
    let blind = eq_$T(total, $T());
    if first_column + $Ru * GROUP < p.v_n1 { out_set(at + $Ru * GROUP, select(sum$R / total, $T(), blind)); }
}
