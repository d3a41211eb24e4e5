//! Asks a driver which size of subgroup it chooses.

use cubecl::prelude::*;

#[cube(launch)]
fn write_subgroup_size(out: &mut [u32]) {
    if UNIT_POS == 0 {
        out[0] = PLANE_DIM;
    }
}

/// Whether workgroups of cubek's shape get the device's largest subgroups. cubek takes that for
/// granted, and its routines for tensor cores would race with smaller ones.
#[allow(unsafe_code, reason = "cubecl leaves a buffer's length to its caller")]
pub fn has_largest_subgroups(client: &Client) -> bool {
    let largest = client.properties().hardware.plane_size_max;
    let out = client.empty(4);
    // SAFETY: the buffer holds one word.
    let argument = unsafe { BufferArg::from_raw_parts(out.clone(), 1) };
    write_subgroup_size::launch(
        client,
        CubeCount::new_single(),
        CubeDim::new_2d(largest, 4),
        argument,
    );
    client.read_one(out).is_ok_and(|size| size[..4] == largest.to_le_bytes())
}
