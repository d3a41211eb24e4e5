var<workgroup> weights: array<$T, GROUP>;
?table var<workgroup> value_rows: array<u32, GROUP>;
var<workgroup> visible: vec2<u32>;

fn score_of(query: u32, key: u32) -> $T {
    var sums = vec4<$T>();
    var i = 0u;
    for (; i + 4u <= p.q_n1; i += 4u) {
        sums += q_four(query + i * p.q_s1, p.q_s1) * k_four(key + i * p.k_s1, p.k_s1);
    }
    for (; i < p.q_n1; i++) { sums.x += q_get(query + i * p.q_s1) * k_get(key + i * p.k_s1); }
    var score = (sums.x + sums.y + sums.z + sums.w) * scale();
    ?softcap score = softcap() * tanh_$T(score / softcap());
    return score;
}

// A workgroup takes one query through the keys, a tile at a time. Each thread scores one key of
// the tile, and then adds the tile's values to its own few columns. Sums are kept relative to
// the highest score so far, and are scaled down when that rises.
fn run(id: u32) {
    let thread = id % GROUP;
    let row = id / GROUP / p.slabs;
    let head = row / p.q_n0;
    let query = row % p.q_n0;
    let first_column = id / GROUP % p.slabs * GROUP * ROWS + thread;
    let sequence = head / p.heads;
    let key_head = head % p.heads / (p.heads / p.key_heads);
    let query_row = q_place(head) + query * p.q_s0;
    let keys = k_place(sequence * p.key_heads + key_head);
    let values = v_place(sequence * p.key_heads + key_head);
    check_table(id);
    if thread == 0u {
        let end = select(p.keys, position_of(sequence) + query + 1u, p.causal == 1u);
        visible = vec2(end - min(end, p.window), min(end, p.keys));
    }
    // The loop has barriers, so a compiler must be able to see that all threads share its bounds.
    let bounds = workgroupUniformLoad(&visible);
    let seen = bounds.y;

    var top = -infinity_$T();
    var total = $T();
    var sum$R = $T();
    let column$R = min(first_column + $Ru * GROUP, p.v_n1 - 1u) * p.v_s1;
    for (var first = bounds.x; first < seen; first += GROUP) {
        let key = first + thread;
        var score = -infinity_$T();
        if key < seen {
            var key_row = keys + key * p.k_s0;
            ?table let slot = slot_of(sequence, key);
            ?table key_row = k_place(slot.x * p.key_heads + key_head) + slot.y * p.k_s0;
            ?table value_rows[thread] = v_place(slot.x * p.key_heads + key_head) + slot.y * p.v_s0;
            score = score_of(query_row, key_row);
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
            var value_row = values + (first + i) * p.v_s0;
            ?table value_row = value_rows[i];
            sum$R += weight * v_get(value_row + column$R);
        }
        ?table workgroupBarrier();
    }
    let at = out_place(head) + query * p.out_s0 + first_column;
    let blind = eq_$T(total, $T());
    if first_column + $Ru * GROUP < p.v_n1 { out_set(at + $Ru * GROUP, select(sum$R / total, $T(), blind)); }
}
