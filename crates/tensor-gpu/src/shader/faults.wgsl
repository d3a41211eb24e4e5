@group(0) @binding($BINDING) var<storage, read_write> faults: array<atomic<u32>>;

// Raises this launch's flag. The first thread to do so leaves the value that was wrong.
fn fault(value: long) {
    if atomicExchange(&faults[p.fault], 1u) == 0u {
        atomicStore(&faults[p.fault + 1u], value.x);
        atomicStore(&faults[p.fault + 2u], value.y);
    }
}

// An index below `end`. Any other is a fault, and counts as 0.
fn checked(index: long, end: u32) -> u32 {
    if index.y == 0u && index.x < end { return index.x; }
    fault(index);
    return 0u;
}
