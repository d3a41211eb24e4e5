//! Any bytes as the first frame, in either direction.
#![no_main]

use tensor_protocol::{HandshakeReply, Hello, Versions};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let frame = [b"TLTN", input].concat();
    for frame in [input, &frame] {
        if let Ok(hello) = Hello::decode(frame) {
            assert_eq!(Hello::decode(&hello.encode(Versions::OURS)), Ok(hello));
        }
        if let Some(reply) = HandshakeReply::decode(frame) {
            assert!(HandshakeReply::decode(&reply.encode()).is_some());
            if let HandshakeReply::Welcome { info, limits, .. } = reply {
                assert!(!info.name().contains(char::is_control));
                assert!(!limits.is_valid() || limits.window > u64::from(limits.frame_limit));
            }
        }
    }
});
