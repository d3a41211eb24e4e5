fn run(id: u32) {
    var at = out_place(id);
    ?position at += checked(p.flag, long_of_$I(position_at(0u)), p.end) * p.stride;
    out_set(at, x_at(id));
}
