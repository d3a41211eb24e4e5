//! What buffers hold, and what is counted for them.

use super::*;

const MIB: u64 = 1 << 20;

fn device(limit: u64) -> (MemoryBudget, Arc<Pools>) {
    let pools = Pools::new(limit);
    (MemoryBudget::with_cache(limit, pools.clone()), pools)
}

#[test]
fn a_pooled_buffer_is_reused_only_by_its_session_and_zeroed_on_request() {
    let (budget, pools) = device(4 * MIB);
    let [own, other] = [(); 2].map(|()| Allocator::new(budget.clone(), &pools));
    own.allocate(MIB, false).unwrap().bytes_mut().fill(7);
    assert_eq!(budget.used(), 0);
    assert!(other.allocate(MIB, false).unwrap().bytes().iter().all(|byte| *byte == 0));
    assert_eq!(own.allocate(MIB, false).unwrap().bytes()[5], 7);
    assert!(own.allocate(MIB, true).unwrap().bytes().iter().all(|byte| *byte == 0));
}

#[test]
fn a_large_buffer_is_kept_only_while_the_session_holds_as_much() {
    let (budget, pools) = device(1024 * MIB);
    let allocator = Allocator::new(budget, &pools);
    let weights = allocator.allocate(200 * MIB, false).unwrap();
    drop(allocator.allocate(100 * MIB, false).unwrap());
    assert_eq!(pools.bytes(), 100 * MIB);
    drop(weights);
    assert!(pools.bytes() <= 72 * MIB);
}

#[test]
#[cfg(target_os = "linux")]
fn buffers_of_other_sizes_share_the_pages_of_a_freed_one_and_join_again() {
    let (budget, pools) = device(1024 * MIB);
    let allocator = Allocator::new(budget, &pools);
    allocator.allocate(8 * MIB, false).unwrap().bytes_mut().fill(7);
    for _ in 0..3 {
        let parts =
            [MIB + 1, 3 * MIB + 77, 2 * MIB].map(|len| allocator.allocate(len, false).unwrap());
        assert!(parts.iter().all(|part| part.bytes().iter().all(|byte| *byte == 7)));
        drop(parts);
        assert_eq!(pools.bytes(), 8 * MIB);
    }
    assert_eq!(allocator.allocate(8 * MIB, false).unwrap().bytes()[0], 7);
}

#[test]
fn what_an_idle_session_keeps_makes_way_for_the_tensors_of_another() {
    let (budget, pools) = device(10 * MIB);
    let [idle, busy] = [(); 2].map(|()| Allocator::new(budget.clone(), &pools));
    drop([(); 4].map(|()| idle.allocate(MIB, false).unwrap()));
    let _first = busy.allocate(6 * MIB, false).unwrap();
    assert_eq!(pools.bytes(), 4 * MIB);
    let _second = busy.allocate(3 * MIB, false).unwrap();
    assert_eq!(pools.bytes(), MIB);
}

#[test]
fn buffers_of_any_size_are_apart_aligned_and_all_given_back() {
    let (budget, pools) = device(1024 * MIB);
    let spare = budget.spare_overhead();
    let allocator = Allocator::new(budget.clone(), &pools);
    let mut random = fastrand::Rng::with_seed(1);
    let mut held: Vec<(u8, Buffer)> = Vec::new();
    for step in 0..30_000 {
        let longest = 1 << random.u32(..16);
        let len = random.usize(..=longest);
        let mut buffer = allocator.allocate(len as u64, true).unwrap();
        let alignment = if len < 1024 { 8 } else { 64 };
        assert!(buffer.bytes().as_ptr().addr().is_multiple_of(alignment));
        assert!(buffer.bytes().len() == len && buffer.bytes().iter().all(|byte| *byte == 0));
        buffer.bytes_mut().fill(step as u8);
        held.push((step as u8, buffer));
        while !held.is_empty() && random.u8(..100) < 45 {
            held.swap_remove(random.usize(..held.len()));
        }
    }
    assert_eq!(budget.used(), held.iter().map(|(_, it)| it.len as u64).sum());
    drop(allocator);
    assert!(held.iter().all(|(mark, it)| it.bytes().iter().all(|byte| byte == mark)));
    drop(held);
    assert_eq!((budget.used(), budget.spare_overhead(), pools.bytes()), (0, spare, 0));
}

#[test]
fn free_slots_count_and_can_be_taken_again_when_the_memory_is_full() {
    let (budget, pools) = device(32 * MIB);
    let allocator = Allocator::new(budget.clone(), &pools);
    let fill = |len| Vec::from_iter(std::iter::from_fn(|| allocator.allocate(len, false).ok()));
    let mut small = fill(1024);
    assert_eq!(small.len(), 32 << 10);
    let mut is_odd = false;
    small.retain(|_| {
        is_odd = !is_odd;
        is_odd
    });
    // The free slots take 16 MiB, of which 8 are within the allowance. A huge page that is begun
    // takes up to 2 more.
    let mut large = fill(64 << 10);
    assert!((96..=128).contains(&large.len()), "{}", large.len());
    // That page may have passed the limit, and then nothing is given out.
    while budget.used() + PADDING_STEP > budget.limit() {
        large.pop();
    }
    assert!(budget.used() > 31 * MIB);
    // Free slots are taken until the buffers alone reach the limit.
    let held = ((small.len() + fill(1024).len() + 64 * large.len()) << 10) as u64;
    assert!((31 * MIB..=32 * MIB).contains(&held), "{held}");
}
