use std::time::Duration;

use tensor_ir::{DType, Result};

use super::{adapter, session};
use crate::GpuOptions;
use crate::context::Context;
use crate::cubek::Call;
use crate::tune::choose;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Routine {
    Refuses,
    Panics,
    Slow,
    Quick,
}

use Routine::*;

/// Which routines ran, in their order, and the one whose result counts.
fn choice(
    cx: &mut Context,
    rivals: &[Routine],
    others: &[Routine],
) -> (Vec<Routine>, Result<Routine>) {
    let out = cx.allocate(&[1], DType::F32).unwrap();
    let mut ran = Vec::new();
    let chosen = choose(
        cx,
        || format!("{rivals:?}"),
        rivals,
        others,
        |cx, routine| {
            ran.push(routine);
            let call = Call {
                kernel: format!("{routine:?}"),
                out: &out,
                work: 1,
                uses_tensor_cores: false,
            };
            let launch = |_: &_| match routine {
                Refuses => Err("the tile is too large"),
                Panics => panic!("the set-up failed"),
                Slow | Quick => {
                    std::thread::sleep(Duration::from_millis(if routine == Slow {
                        1000
                    } else {
                        0
                    }));
                    Ok(())
                }
            };
            cx.call_cubek(call, launch).map(|()| routine)
        },
    );
    ran.dedup();
    (ran, chosen)
}

#[test]
fn the_fastest_routine_is_found_once_and_kept_on_disk() {
    let Some(_) = adapter() else { return };
    let folder = tempfile::tempdir().unwrap();
    let open = || session(GpuOptions::default().tuning_folder(folder.path()).open(0).unwrap());
    let rivals = [Panics, Slow, Quick, Refuses];
    let tuned = (vec![Panics, Slow, Quick, Refuses, Quick], Ok(Quick));
    let mut first = open();
    assert_eq!(choice(&mut first, &rivals, &[]), tuned);
    assert_eq!(first.counts.launches, 1);
    for cx in [&mut first, &mut open()] {
        assert_eq!(choice(cx, &rivals, &[]), (vec![Quick], Ok(Quick)));
    }

    let file = std::fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    std::fs::write(&file, &std::fs::read(&file).unwrap()[..20]).unwrap();
    assert_eq!(choice(&mut open(), &rivals, &[]), tuned);
    assert_eq!(choice(&mut open(), &rivals, &[]).0, [Quick]);
}

#[test]
fn a_routine_that_is_refused_or_panics_gives_way_and_only_the_last_fails_the_op() {
    let Some(_) = adapter() else { return };
    // A folder that cannot be made costs only the cache.
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut cx =
        session(GpuOptions::default().tuning_folder(file.path().join("below")).open(0).unwrap());
    assert_eq!(choice(&mut cx, &[Refuses, Panics], &[Quick]).1, Ok(Quick));
    assert_eq!(
        choice(&mut cx, &[Refuses, Panics], &[Quick]),
        (vec![Refuses, Panics, Quick], Ok(Quick))
    );
    let failure = choice(&mut cx, &[Panics], &[Refuses]).1.unwrap_err();
    assert!(failure.to_string().contains("the tile is too large"), "{failure}");
    assert_eq!(cx.finish(), Ok(()));
}
