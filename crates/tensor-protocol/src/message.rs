//! The frames of an open session.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tensor_compute::{Answer, Query, Request, Ticket, TransferToken};
use tensor_ir::{DType, Dims, Error, Instruction, Quantization, Result, TensorId, wire_enum};

use crate::{Delta, encode, violation};

/// The most bytes of an encoded [`Head`].
pub const HEAD_LIMIT: usize = 256 << 10;

wire_enum! {
    /// What one side tells the other. One with a `len` is followed by that many raw bytes.
    #[derive(Clone, Debug, PartialEq)]
    pub enum Message {
        /// Nothing but the head's numbers, and a keep-alive.
        Ack = 0,
        /// The session is over, for this `cause`.
        Close { cause: Error } = 1,
        /// [`Request::Execute`].
        Execute { batch: Vec<Instruction> } = 2,
        /// [`Request::Create`].
        Create { id: TensorId, dims: Dims, dtype: DType, len: u32 } = 3,
        /// [`Request::Empty`].
        Empty { id: TensorId, dims: Dims, dtype: DType } = 4,
        /// [`Request::Write`].
        Write { id: TensorId, offset: u64, len: u32 } = 5,
        /// [`Request::Query`], under a number that its replies repeat.
        Query { request: u64, query: Query } = 6,
        /// The next bytes of a read.
        Data { request: u64, len: u32 } = 7,
        /// The end of a query.
        Done { request: u64, answer: Result<Answer> } = 8,
        /// Pins the bytes of tensor `id` under `transfer_token`.
        Export { id: TensorId, transfer_token: TransferToken } = 9,
        /// Lets go of what an `Export` has pinned.
        Release { transfer_token: TransferToken } = 10,
        /// [`Request::Import`], which ends with a `Done`. The server fetches by the `ticket` if
        /// there is one and it can; or else, if `through_client`, what the client has `offered`.
Import { request: u64, id: TensorId, dims: Dims, dtype: DType, ticket: Option<Ticket>, offered: Option<TransferToken>, through_client: bool } = 11,
        /// Asks for `len` pinned bytes from `offset`, under a number that the answer repeats.
        Fetch { fetch: u64, transfer_token: TransferToken, offset: u64, len: u32 } = 12,
        /// The bytes that a `Fetch` asked for.
        Chunk { fetch: u64, len: u32 } = 13,
        /// Why a `Fetch` gets none.
        NoChunk { fetch: u64, cause: Error } = 14,
        /// The server is shutting down, and will end the session in `millis`.
        Draining { millis: u64 } = 15,
        /// Asks which `blocks` the store holds. The `Data` has a byte for each, 1 if it does.
        Offer { request: u64, blocks: Vec<Block> } = 16,
        /// Starts a weight whose blocks have this `digest`. Those that the server then lacks it takes
        /// from the checkpoint `published`, or fetches from what the client has `offered`.
        Load { dims: Dims, dtype: DType, digest: [u8; 32], offered: Option<TransferToken>, published: Option<String> } = 17,
        /// The weight's next `block`, of `dtype`, which the server may have to `quantize`. Its bytes
        /// follow, unless `len` is 0.
        Block { block: Block, dtype: DType, quantize: Option<Quantization>, len: u32 } = 18,
        /// Makes the weight tensor `id`, and ends with a `Done`.
        Loaded { request: u64, id: TensorId } = 19,
        /// Asks for a `block` of the checkpoint that is published as `name`, or for its catalogue.
        /// If there is no such checkpoint, no `Data` comes.
        Published { request: u64, name: String, block: Option<Block> } = 20,
        /// An `Execute`, coded against the earlier ones of this kind. It costs what that does.
        ExecuteDelta { delta: Delta } = 21,
        /// The client wants this `window`. If that is the least, it keeps to it from here on, and
        /// gets no answer.
        WindowRequest { window: u64 } = 22,
        /// The `window` that the server grants for a `WindowRequest`.
        WindowUpdate { window: u64 } = 23,
        /// The server keeps no more replies until those before this are acknowledged.
        AckRequest = 24,
    }
}

/// Up to [`Request::CHUNK`] bytes of a weight, by their BLAKE3 hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Block {
    /// The hash.
    pub hash: [u8; 32],
    /// How many bytes it has.
    pub len: u32,
}

impl Block {
    /// The block that is `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self { hash: blake3::hash(bytes).into(), len: bytes.len() as u32 }
    }

    /// Adds this block, with how it is loaded, to a weight's digest.
    pub fn add_to(
        &self,
        digest: &mut blake3::Hasher,
        dtype: DType,
        quantize: Option<Quantization>,
    ) {
        digest.update(&encode(Vec::new(), &(self, dtype, quantize)));
    }
}

impl Message {
    /// The `Execute` whose batch fills `bytes`.
    pub(super) fn decode_batch(bytes: &[u8]) -> Result<Self> {
        match postcard::take_from_bytes(bytes).map_err(violation)? {
            (batch, []) => Ok(Self::Execute { batch }),
            _ => Err(violation("bytes follow a batch")),
        }
    }

    /// How many raw bytes follow.
    pub fn payload_len(&self) -> usize {
        match self {
            Self::Create { len, .. }
            | Self::Write { len, .. }
            | Self::Data { len, .. }
            | Self::Block { len, .. }
            | Self::Chunk { len, .. } => *len as usize,
            _ => 0,
        }
    }

    /// Whether this is outside the sequence: it has no number, costs nothing and never waits.
    pub fn is_control(&self) -> bool {
        matches!(self, Self::Ack | Self::Close { .. })
    }

    /// The credit that this takes: the [`Request::cost`] of what it stands for. Fetches and their
    /// answers take none, and pass those that wait for some: they may be waiting for the very bytes
    /// that these bring.
    pub fn cost(&self) -> u64 {
        match self {
            Self::Ack | Self::Close { .. } | Self::Draining { .. } => 0,
            Self::Fetch { .. } | Self::Chunk { .. } | Self::NoChunk { .. } => 0,
            Self::WindowRequest { .. } | Self::WindowUpdate { .. } => 0,
            Self::Import { .. } | Self::Load { .. } | Self::Published { .. } => {
                Request::BASE_COST + Request::IMPORT_COST
            }
            Self::Offer { blocks, .. } => Request::BASE_COST + 40 * blocks.len() as u64,
            Self::Execute { batch } => {
                Request::BASE_COST + batch.iter().map(Instruction::cost).sum::<u64>()
            }
            _ => Request::BASE_COST + self.payload_len() as u64,
        }
    }
}

/// A message with the numbers that every frame carries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    /// This message's number in its direction, from 1; or 0 for a control message.
    pub sequence: u64,
    /// The last sequence number that the sender has received.
    pub ack: u64,
    /// The cost of all the messages that the sender has consumed.
    pub consumed: u64,
    /// What is said.
    pub message: Message,
}

impl Head {
    /// The head's bytes.
    pub fn encode(&self) -> Bytes {
        let instructions =
            if let Message::Execute { batch } = &self.message { batch.len() } else { 0 };
        encode(Vec::with_capacity(48 + 12 * instructions), self)
    }

    /// Reads a head that fills `bytes`, and is within the limits.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (head, rest) = postcard::take_from_bytes::<Self>(bytes).map_err(violation)?;
        if !rest.is_empty() {
            return Err(violation("bytes follow a message"));
        }
        match &head.message {
            message if message.payload_len() > Request::CHUNK => {
                Err(violation("a chunk is too long"))
            }
            Message::Block { block, .. } | Message::Published { block: Some(block), .. }
                if block.len as usize > Request::CHUNK =>
            {
                Err(violation("a block is too long"))
            }
            // Its cost would not cover the memory that such a shape takes in the queue.
            Message::Create { dims, .. }
            | Message::Empty { dims, .. }
            | Message::Import { dims, .. }
            | Message::Load { dims, .. }
                if dims.len() > 32 =>
            {
                Err(violation("a shape is too long"))
            }
            Message::ExecuteDelta { .. } => Ok(head),
            message if (bytes.len() as u64) > message.cost() + 4096 => {
                Err(violation("a message is too long"))
            }
            _ => Ok(head),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn whatever_decodes_encodes_to_the_same_message(tag in 0u8..25, body in prop::collection::vec(0u8..6, 0..10)) {
            if let Ok(head) = Head::decode(&[&[1, 0, 0, tag], &body[..]].concat()) {
                prop_assert_eq!(Head::decode(&head.encode()).unwrap(), head);
            }
        }
    }
}
