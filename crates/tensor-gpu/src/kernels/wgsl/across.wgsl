var<workgroup> partial: array<$T, GROUP>;

// The sum or the maximum of the workgroup's values. Each of its threads calls this, and gets it.
fn across(thread: u32, value: $T, largest: bool) -> $T {
    partial[thread] = value;
    workgroupBarrier();
    for (var width = GROUP / 2u; width >= 8u; width /= 2u) {
        if thread < width { partial[thread] = joined(partial[thread], partial[thread + width], largest); }
        workgroupBarrier();
    }
    var result = partial[0];
    for (var i = 1u; i < 8u; i++) { result = joined(result, partial[i], largest); }
    workgroupBarrier();
    return result;
}

fn joined(a: $T, b: $T, largest: bool) -> $T { return select(a + b, maximum_$T(a, b), largest); }
