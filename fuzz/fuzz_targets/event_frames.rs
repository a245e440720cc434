//! What a local program writes to the event bus.

#![no_main]

use bytes::BytesMut;
use saltern_common::Series;
use saltern_common::event::{self, Event};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut buffer = BytesMut::from(input);
    while let Ok(Some(body)) = event::take_body(&mut buffer) {
        Event::tag_of(&body);
        for series in [Series::V3006, Series::V3008] {
            let mut relayed = BytesMut::from(event::frame_for_reader(&event::frame(&body), series));
            assert_eq!(event::take_body(&mut relayed).unwrap().as_ref(), Some(&body));
            if let Some(event) = Event::unpack(&body) {
                event.pack(series, 64);
            }
        }
    }
});
