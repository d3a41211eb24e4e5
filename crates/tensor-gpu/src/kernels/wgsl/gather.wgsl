// `x` holds the `count` slices from `first`. Another launch takes the indices of the others.
fn run(id: u32) {
    let slice = checked(p.flag, long_of_$I(index_at(id)), p.size) - p.first;
    if slice < p.count { out_set(id, x_get(x_place(id) + slice * p.stride)); }
}
