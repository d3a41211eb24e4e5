struct Parameters { $FIELDS threads: u32 }
@group(0) @binding(0) var<uniform> p: Parameters;
const GROUP = $GROUPu;

// A launch has at most 65,535 workgroups in a row, so it has as many rows as it needs.
@compute @workgroup_size(GROUP)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) local: u32,
) {
    let first = (group.y * groups.x + group.x) * GROUP;
    if $THREAD < p.threads { run(first + local); }
}
