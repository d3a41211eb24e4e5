//! What a runner records of its work while it is profiled.

use tensor_ir::{OpSpec, TensorId};

/// What a runner was doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// One op, by its code in the op table.
    Op(u16),
    /// A batch, with all of its ops.
    Batch,
    /// Reading this tensor.
    Read(TensorId),
    /// Taking in a tensor's bytes.
    Upload,
    /// Fetching a tensor from another session, with the wait until that has made it.
    Move,
}

impl Work {
    /// Running the op of this row.
    pub fn op(spec: OpSpec) -> Self {
        Self::Op(spec.code())
    }

    /// A name for people.
    pub fn name(self) -> String {
        match self {
            Self::Op(code) => {
                let known = OpSpec::all().into_iter().find(|spec| spec.code() == code);
                known.map_or_else(|| format!("op {code}"), |spec| spec.to_string())
            }
            Self::Batch => "batch".into(),
            Self::Read(_) => "read".into(),
            Self::Upload => "upload".into(),
            Self::Move => "waiting for another device".into(),
        }
    }
}

/// A stretch of work, in nanoseconds from the start of the profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// What was done.
    pub work: Work,
    /// When it began.
    pub start: u64,
    /// When it ended.
    pub end: u64,
}

impl Span {
    /// The most spans of one profile. Later work is not recorded.
    pub const LIMIT: usize = 1 << 19;

    /// The bytes of one on the wire.
    pub const BYTES: usize = 24;

    /// Its bytes: the kind and the detail as `u32`, then the start and the end as `u64`.
    pub fn to_bytes(self) -> impl Iterator<Item = u8> {
        let (kind, detail) = match self.work {
            Work::Op(code) => (0, code.into()),
            Work::Batch => (1, 0),
            Work::Read(id) => (2, id.0),
            Work::Upload => (3, 0),
            Work::Move => (4, 0),
        };
        [kind | u64::from(detail) << 32, self.start, self.end]
            .into_iter()
            .flat_map(u64::to_le_bytes)
    }

    /// The spans in `bytes`, without those of a kind that this release does not know.
    pub fn parse(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks::<8>().0.as_chunks::<3>().0.iter().filter_map(|words| {
            let [head, start, end] = words.map(u64::from_le_bytes);
            let work = match (head as u32, (head >> 32) as u32) {
                (0, code) => Work::Op(code.try_into().ok()?),
                (1, _) => Work::Batch,
                (2, id) => Work::Read(TensorId(id)),
                (3, _) => Work::Upload,
                (4, _) => Work::Move,
                _ => return None,
            };
            Some(Self { work, start, end: end.max(start) })
        })
    }
}
