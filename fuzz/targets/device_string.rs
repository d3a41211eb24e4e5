//! Any text as a server's device string. Nothing is connected to.
#![no_main]

use tensor_comm::Address;

libfuzzer_sys::fuzz_target!(|input: &str| {
    for start in ["", "ws://", "wss://h:1?pin=", "iroh://", "iroh://endpoint"] {
        match Address::parse_device(&format!("{start}{input}")) {
            Ok((address, index)) => {
                // What a device displays as names that device, and is one line.
                let shown = address.device_string(index);
                assert!(!shown.contains(char::is_control), "{shown:?}");
                let (again, again_index) = Address::parse_device(&shown).expect(&shown);
                assert!(again.same_server(&address) && again_index == index, "{shown:?}");
            }
            Err(error) => assert!(!error.to_string().contains(char::is_control)),
        }
    }
});
