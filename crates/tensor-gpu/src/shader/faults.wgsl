@group(0) @binding($BINDING) var<storage, read_write> faults: array<atomic<u32>>;

// Raises a flag. The first thread to do so leaves the value that was wrong.
fn fault(flag: u32, value: long) {
    if atomicExchange(&faults[flag], 1u) == 0u {
        atomicStore(&faults[flag + 1u], value.x);
        atomicStore(&faults[flag + 2u], value.y);
    }
}

// An index below `end`. Any other raises `flag`, and counts as 0.
fn checked(flag: u32, index: long, end: u32) -> u32 {
    if index.y == 0u && index.x < end { return index.x; }
    fault(flag, index);
    return 0u;
}
