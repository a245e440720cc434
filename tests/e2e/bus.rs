//! The sockets of the event bus.

use std::io::Write;
use std::os::unix::net::UnixStream;

use nix::sys::signal::Signal;
use saltern::client::bus::{self, EventReader};
use saltern_common::event::{self, Event};
use saltern_common::{Map, Series};
use saltern_tests::{Site, block_on, signal};

#[test]
fn a_reader_gets_what_is_written_after_it_has_connected() {
    let site = Site::new("");
    let master = site.start();
    let addresses = master.addresses();
    let events = master.events();
    let mut writer = UnixStream::connect(site.path("run/master_event_pull.ipc")).unwrap();
    let mut write = |tag| {
        let body = Event::new(tag, Map::new()).pack(Series::V3006, 1000);
        writer.write_all(&event::frame(&body)).unwrap();
    };
    write("accepted");
    events.next("accepted");

    // The master wakes to find the writer ready before the reader.
    signal(master.pid(), Signal::SIGSTOP);
    write("before");
    let mut reader = block_on(EventReader::connect(&addresses)).unwrap();
    write("question");
    signal(master.pid(), Signal::SIGCONT);

    events.next("question");
    bus::fire(&addresses, [Event::new("end", Map::new())]).unwrap();
    let tags = std::iter::repeat_with(|| block_on(reader.next()).unwrap().tag);
    assert!(tags.take_while(|tag| tag != "end").any(|tag| tag == "question"));
}
