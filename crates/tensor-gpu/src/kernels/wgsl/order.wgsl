struct Entry { place: u32, value: $T }

// Entry `i` of the row that starts at `start` of `x`, and at `first` of the places.
fn entry(start: u32, first: u32, i: u32) -> Entry {
    var place = i;
    ?places place = places_at(first + i).x;
    return Entry(place, x_get(start + place * p.x_s0));
}

// Equal values keep the order of their places.
fn precedes(a: Entry, b: Entry) -> bool {
    if is_nan_$T(a.value) != is_nan_$T(b.value) { return is_nan_$T(a.value) == (p.nan_first == 1u); }
    if is_nan_$T(a.value) || eq_$T(a.value, b.value) { return a.place < b.place; }
    return less_$T(b.value, a.value) == (p.descending == 1u);
}
