//! Pins each row's code, cost and bytes. `snapshots.txt` gains lines, and none of them ever changes.

use super::{FieldSource, Op, OpSpec};
use crate::{Dims, Instruction, Scalar};

/// Gives each field a value of its own, by its name, so that fields which swap places show.
struct ByName {
    flags: bool,
}

fn number(name: &str) -> usize {
    name.bytes().fold(0, |sum, byte| (sum * 31 + usize::from(byte)) % 101)
}

impl FieldSource for ByName {
    fn integer(&mut self, name: &str) -> i64 {
        number(name) as i64
    }

    fn scalar(&mut self, name: &str) -> Scalar {
        number(name).into()
    }

    fn sizes(&mut self, name: &str, len: Option<usize>) -> Dims {
        (number(name)..).take(len.unwrap_or(5)).collect()
    }

    fn flag(&mut self, name: &str) -> bool {
        number(name).is_multiple_of(2) == self.flags
    }

    fn choice(&mut self, _: &str, _: &[&str]) -> usize {
        1 + usize::from(self.flags)
    }
}

fn hex(op: Op) -> String {
    let bytes = postcard::to_stdvec(&op).unwrap();
    assert_eq!(postcard::from_bytes::<Op>(&bytes).as_ref(), Ok(&op));
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn ops_keep_their_codes_their_costs_and_their_bytes() {
    let mut lines = String::new();
    for row in OpSpec::all() {
        let ops = [false, true].map(|flags| row.build(&mut ByName { flags }));
        let op = ops[0].clone();
        let cost = Instruction { op, inputs: Vec::new().into(), outputs: Vec::new().into() }.cost();
        let mut forms = ops.map(hex).to_vec();
        forms.dedup();
        lines += &format!("{row} {} {cost} {}\n", row.code(), forms.join(" "));
    }
    let pinned: Vec<_> = include_str!("snapshots.txt").lines().collect();
    let new: Vec<_> = lines.lines().filter(|line| !pinned.contains(line)).collect();
    assert!(new.is_empty(), "snapshots.txt lacks the lines\n{}", new.join("\n"));
    assert_eq!(pinned.len(), lines.lines().count(), "a row that is pinned has gone");
}
