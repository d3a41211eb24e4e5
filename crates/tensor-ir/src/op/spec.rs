//! The rows of the op table: one for each op, and for each member of a family.

use std::fmt;
use std::sync::LazyLock;

use super::{FieldSource, Op};
use crate::{DTypeSet, Dims, Scalar};

/// One row of the op table. It displays as the op's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpSpec {
    pub(crate) code: u16,
    name: [&'static str; 2],
    pub(crate) dtypes: DTypeSet,
}

/// The most members that a family has room for.
const MEMBERS: u16 = 64;

/// A row, with the places of its variant and of its member.
struct Row {
    spec: OpSpec,
    variant: usize,
    member: usize,
}

static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| {
    let mut rows = Vec::new();
    for (variant, build) in Op::BUILDERS.iter().enumerate() {
        for member in 0..usize::from(MEMBERS) {
            let spec = build(&mut WithMember(member, &mut Zeros)).spec();
            if rows.last().is_some_and(|last: &Row| last.spec == spec) {
                break;
            }
            rows.push(Row { spec, variant, member });
        }
    }
    rows
});

impl OpSpec {
    #[inline]
    pub(super) fn new(tag: u16, member: u16, name: [&'static str; 2], dtypes: DTypeSet) -> Self {
        Self { code: tag * MEMBERS + member, name, dtypes }
    }

    /// Every row of the table.
    pub fn all() -> Vec<Self> {
        ROWS.iter().map(|row| row.spec).collect()
    }

    /// The dtypes that the op takes as its first input or, having no input, makes.
    pub fn dtypes(&self) -> DTypeSet {
        self.dtypes
    }

    /// The number that stands for the row on the wire.
    #[doc(hidden)]
    pub fn code(&self) -> u16 {
        self.code
    }

    /// An op of this row, with the fields that `source` gives.
    #[doc(hidden)]
    pub fn build(&self, source: &mut dyn FieldSource) -> Op {
        let row = ROWS.iter().find(|row| row.spec == *self).expect("each spec is a row's");
        Op::BUILDERS[row.variant](&mut WithMember(row.member, source))
    }

    /// An op of this row, whose fields are zero or empty.
    pub fn sample(&self) -> Op {
        self.build(&mut Zeros)
    }
}

impl fmt::Display for OpSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.name[0], self.name[1])
    }
}

struct Zeros;

impl FieldSource for Zeros {
    fn integer(&mut self, _: &str) -> i64 {
        0
    }

    fn scalar(&mut self, _: &str) -> Scalar {
        0.into()
    }

    fn sizes(&mut self, _: &str, _: Option<usize>) -> Dims {
        Dims::new()
    }

    fn flag(&mut self, _: &str) -> bool {
        false
    }

    fn choice(&mut self, _: &str, _: &[&str]) -> usize {
        0
    }
}

/// A source that also says which member of a family is meant.
struct WithMember<'a>(usize, &'a mut dyn FieldSource);

impl FieldSource for WithMember<'_> {
    fn integer(&mut self, name: &str) -> i64 {
        self.1.integer(name)
    }

    fn scalar(&mut self, name: &str) -> Scalar {
        self.1.scalar(name)
    }

    fn sizes(&mut self, name: &str, len: Option<usize>) -> Dims {
        self.1.sizes(name, len)
    }

    fn flag(&mut self, name: &str) -> bool {
        self.1.flag(name)
    }

    fn choice(&mut self, name: &str, among: &[&str]) -> usize {
        self.1.choice(name, among)
    }

    fn member(&mut self, count: usize) -> usize {
        self.0.min(count - 1)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_op_has_its_own_name_and_code() {
        let rows = OpSpec::all();
        assert_eq!(rows.iter().map(|row| row.code).collect::<HashSet<_>>().len(), rows.len());
        assert_eq!(rows.iter().map(OpSpec::to_string).collect::<HashSet<_>>().len(), rows.len());
    }

    #[test]
    fn the_core_has_at_most_25_ops_or_families() {
        let core = OpSpec::all().into_iter().filter(|row| row.sample().core().is_some());
        let families: HashSet<_> = core.map(|row| row.code / MEMBERS).collect();
        assert!((1..=25).contains(&families.len()), "{}", families.len());
    }
}
