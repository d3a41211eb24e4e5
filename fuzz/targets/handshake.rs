//! Any bytes as the first frame, in either direction.
#![no_main]

use tensor_protocol::{Hello, Verdict, Versions};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let frame = [b"TLTN", input].concat();
    for frame in [input, &frame] {
        if let Ok((_, hello)) = Hello::decode(frame) {
            assert_eq!(Hello::decode(&hello.encode(Versions::OURS)).map(|(_, it)| it), Ok(hello));
        }
        if let Some(verdict) = Verdict::decode(frame) {
            assert!(Verdict::decode(&verdict.encode()).is_some());
            if let Verdict::Welcome { info, terms, .. } = verdict {
                assert!(!info.name().contains(char::is_control));
                assert!(!terms.are_valid() || terms.window > u64::from(terms.frame_limit));
            }
        }
    }
});
