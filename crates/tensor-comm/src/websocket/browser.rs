//! WebSocket in a browser, which does the framing and TLS itself.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use gloo_timers::callback::Timeout;
use send_wrapper::SendWrapper;
use web_sys::js_sys::{ArrayBuffer, Reflect, Uint8Array, global};
use web_sys::wasm_bindgen::prelude::{Closure, JsCast, JsValue};
use web_sys::{BinaryType, MessageEvent, WebSocket};

use super::WebSocketUrl;
use crate::link::{opening, too_long, unreachable};
use crate::{Connector, DialRule, FrameSink, FrameSource, Link, LinkError, Opening, Peer};

/// The bytes that the browser may hold unsent. It takes any amount, and has no event for their
/// leaving, so a sink that is past this looks again after [`LOOK_AGAIN_MS`].
const UNSENT: u32 = 1 << 20;
const LOOK_AGAIN_MS: u32 = 2;

/// What the socket's events leave for the task that reads it.
#[derive(Default)]
struct Inbox {
    /// A browser cannot stop reading, but that task runs between any two events and takes them all.
    messages: VecDeque<JsValue>,
    reader: Option<Waker>,
}

struct Socket {
    socket: WebSocket,
    inbox: Rc<RefCell<Inbox>>,
    _on_event: Closure<dyn Fn(JsValue)>,
}

impl Socket {
    fn new(url: &str) -> Result<Self, JsValue> {
        let (socket, inbox) = (WebSocket::new(url)?, Rc::<RefCell<Inbox>>::default());
        let shared = inbox.clone();
        let on_event = Closure::<dyn Fn(JsValue)>::new(move |event: JsValue| {
            let mut inbox = shared.borrow_mut();
            inbox.messages.extend(event.dyn_ref::<MessageEvent>().map(MessageEvent::data));
            inbox.reader.iter().for_each(Waker::wake_by_ref);
        });
        let callback = Some(on_event.as_ref().unchecked_ref());
        socket.set_binary_type(BinaryType::Arraybuffer);
        socket.set_onopen(callback);
        socket.set_onmessage(callback);
        socket.set_onclose(callback);
        Ok(Self { socket, inbox, _on_event: on_event })
    }

    fn wake_at_next_event<T>(&self, cx: &Context) -> Poll<T> {
        self.inbox.borrow_mut().reader = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.socket.set_onopen(None);
        self.socket.set_onmessage(None);
        self.socket.set_onclose(None);
        let _ = self.socket.close();
    }
}

/// The text at a path of properties.
fn text_at(value: JsValue, path: &[&str]) -> String {
    let found = path.iter().try_fold(value, |value, key| Reflect::get(&value, &(*key).into()));
    found.ok().and_then(|it| it.as_string()).unwrap_or_default()
}

impl Connector for WebSocketUrl {
    fn connect(&self, _: DialRule) -> Opening {
        let url = self.clone();
        opening(async move {
            if url.pin.is_some() {
                return Err(unreachable(
                    "a browser cannot pin a certificate; use Iroh, or one that it trusts and no pin=",
                ));
            }
            let socket = Socket::new(&url.without_pin())
                .map_err(|error| unreachable(text_at(error, &["message"])))?;
            poll_fn(|cx| match socket.socket.ready_state() {
                WebSocket::CONNECTING => socket.wake_at_next_event(cx),
                WebSocket::OPEN => Poll::Ready(Ok(())),
                _ => Poll::Ready(Err(did_not_open(&url))),
            })
            .await?;
            let socket = SendWrapper::new(Rc::new(socket));
            let sink = Sink { socket: socket.clone(), alarm: SendWrapper::new(None) };
            Ok(Link::new(Box::new(sink), Box::new(Source(socket)), Peer::Unknown))
        })
    }
}

/// A browser hides from a page why its socket did not open.
fn did_not_open(url: &WebSocketUrl) -> LinkError {
    let origin = text_at(global().into(), &["location", "origin"]);
    let tls = if url.secure { " has a certificate that the browser does not trust," } else { "" };
    unreachable(format_args!(
        "the server is down,{tls} or was not started with --allow-origin {origin}"
    ))
}

struct Sink {
    socket: SendWrapper<Rc<Socket>>,
    alarm: SendWrapper<Option<Timeout>>,
}

impl FrameSink for Sink {
    fn push(&mut self, frame: Bytes) {
        // A socket that has closed says so in the flush.
        if self.socket.socket.ready_state() == WebSocket::OPEN {
            let _ = self.socket.socket.send_with_u8_array(&frame);
        }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.socket.socket.ready_state() != WebSocket::OPEN {
            return Poll::Ready(Err(io::Error::other("the link was closed")));
        } else if self.socket.socket.buffered_amount() < UNSENT {
            return Poll::Ready(Ok(()));
        }
        let waker = cx.waker().clone();
        *self.alarm = Some(Timeout::new(LOOK_AGAIN_MS, move || waker.wake()));
        Poll::Pending
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        let _ = self.socket.socket.close();
        Poll::Ready(Ok(()))
    }
}

struct Source(SendWrapper<Rc<Socket>>);

impl FrameSource for Source {
    fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        limit: usize,
    ) -> Poll<io::Result<Option<Bytes>>> {
        let Some(message) = self.0.inbox.borrow_mut().messages.pop_front() else {
            return match self.0.socket.ready_state() {
                WebSocket::CLOSED => Poll::Ready(Ok(None)),
                _ => self.0.wake_at_next_event(cx),
            };
        };
        Poll::Ready(match message.dyn_ref::<ArrayBuffer>() {
            Some(bytes) if bytes.byte_length() as usize > limit => {
                Err(too_long(bytes.byte_length().into(), limit))
            }
            Some(bytes) => Ok(Some(Uint8Array::new(bytes).to_vec().into())),
            None => Err(io::Error::new(io::ErrorKind::InvalidData, "a WebSocket message is text")),
        })
    }
}
