//! A session's use of the store. All of it runs on the session's own thread, since it waits for the disk.

use std::time::SystemTime;

use bytes::Bytes;
use tensor_compute::{Answer, Loader, Reply, TransferToken};
use tensor_ir::{DType, Error, Result, convert};
use tensor_protocol::{Block, Message, no_such_transfer};
use tensor_store::catalogue::damaged;
use tensor_store::{Readable, WeightStore};

use crate::Grant;
use crate::reply::Replies;

pub struct Loads {
    store: WeightStore,
    grant: Grant,
    replies: Replies,
    /// When the latest offers began. Blocks used since then are of the checkpoint that is being
    /// loaded, and are not evicted for the rest of it.
    offered_at: SystemTime,
    is_offering: bool,
    has_warned: bool,
    current: Current,
}

/// The weight that is being loaded.
#[derive(Default)]
struct Current {
    claimed: [u8; 32],
    digest: blake3::Hasher,
    /// The bytes of its blocks so far.
    offset: u64,
    offered: Option<TransferToken>,
    published: Option<(String, Option<Readable>)>,
}

impl Loads {
    pub fn new(store: WeightStore, grant: Grant, replies: Replies) -> Self {
        let (offered_at, current) = (SystemTime::now(), Current::default());
        Self { store, grant, replies, offered_at, is_offering: false, has_warned: false, current }
    }

    pub fn handle(&mut self, message: Message, data: Bytes, loader: &mut dyn Loader) {
        let was_offering =
            std::mem::replace(&mut self.is_offering, matches!(message, Message::Offer { .. }));
        match message {
            Message::Offer { request, blocks } => {
                if !was_offering {
                    self.offered_at = SystemTime::now();
                }
                let held =
                    blocks.iter().map(|block| u8::from(self.store.holds(&self.grant.user, block)));
                self.answer(request, Ok(held.collect()));
            }
            Message::Load { dims, dtype, digest, offered, published } => {
                let mut key = blake3::Hasher::new();
                key.update(&digest).update(&[dtype as u8, dims.len() as u8]);
                dims.iter().for_each(|size| _ = key.update(&size.to_le_bytes()));
                loader.begin(
                    &dims,
                    dtype,
                    key.update(self.grant.user.as_bytes()).finalize().into(),
                );
                let published = published
                    .map(|name| (name.clone(), self.store.readable(&name, &self.grant.name)));
                self.current =
                    Current { claimed: digest, offered, published, ..Current::default() };
            }
            Message::Block { block, dtype, quantize, len } => {
                let sent = (len > 0).then(|| self.keep(&block, data));
                if loader.wants_bytes() {
                    let bytes = sent.unwrap_or_else(|| self.find(&block));
                    let (dtype, bytes) = match quantize {
                        Some(format) => (
                            DType::U8,
                            bytes
                                .and_then(|it| convert::quantized(&it, dtype, format))
                                .map(Bytes::from),
                        ),
                        None => (dtype, bytes),
                    };
                    loader.append(dtype, bytes.as_deref().map_err(Error::clone));
                }
                block.add_to(&mut self.current.digest, dtype, quantize);
                self.current.offset += u64::from(block.len);
            }
            Message::Loaded { request, id } => {
                let Current { claimed, digest, .. } = std::mem::take(&mut self.current);
                let wrong =
                    || Error::invalid("a weight's blocks are not those that were announced");
                let checked = (digest.finalize() == claimed).then_some(()).ok_or_else(wrong);
                self.answer(request, loader.finish(id, checked).map(|()| Vec::new()));
            }
            Message::Published { request, name, block } => {
                let bytes = match (self.store.readable(&name, &self.grant.name), block) {
                    (None, None) => Ok(Vec::new()),
                    (None, Some(_)) => Err(not_published(&name)),
                    (Some(it), None) => it.catalogue().ok_or_else(|| damaged(&name)),
                    (Some(it), Some(block)) => it.get(&block).ok_or_else(|| damaged(&name)),
                };
                self.answer(request, bytes);
            }
            _ => {}
        }
    }

    /// The bytes of a block that the client did not send, because the store had it.
    fn find(&mut self, block: &Block) -> Result<Bytes> {
        if let Some((name, readable)) = &self.current.published {
            let readable = readable.as_ref().ok_or_else(|| not_published(name))?;
            return readable.get(block).map(Bytes::from).ok_or_else(|| damaged(name));
        } else if let Some(bytes) = self.store.get(&self.grant.user, block) {
            return Ok(bytes.into());
        }
        let offered = self.current.offered.ok_or_else(no_such_transfer)?;
        let fetched = self.replies.exchange.fetch(offered, self.current.offset, block.len);
        self.keep(block, tensor_platform::block_on(fetched, None, "")??)
    }

    /// Stores bytes from the client, if they are `block`. A store that cannot take them fails no load.
    fn keep(&mut self, block: &Block, bytes: Bytes) -> Result<Bytes> {
        if Block::of(&bytes) != *block {
            return Err(Error::invalid("a weight's bytes changed while it was being loaded"));
        }
        if let Err(cause) = self.store.keep(&self.grant.user, block, &bytes, self.offered_at)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(%cause, "the store cannot keep a weight");
        }
        Ok(bytes)
    }

    fn answer(&self, request: u64, bytes: Result<Vec<u8>>) {
        let mut reply = self.replies.to(request);
        let answer = bytes.and_then(|bytes| reply.uncounted_data(bytes));
        reply.finish(answer.map(|()| Answer::Done));
    }
}

fn not_published(name: &str) -> Error {
    Error::invalid(format!("this server does not publish {name:?} to this token"))
}
