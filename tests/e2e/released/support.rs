//! What the tests of releases and the recorder have in common.

use saltern_common::{Map, map, msgpack, zmtp};
use saltern_tests::{Ran, Site, installed_command, run};
use serde_json::Value as Json;

/// A returner that is down until the file `store-is-up` exists. It then writes each event's tag on
/// a line of `stored`.
pub(super) const RETURNER: &str = r"
import os

def _connect():
    if not os.path.exists('$ROOT/store-is-up'):
        raise OSError('the store is down')

def event_return(events):
    _connect()
    with open('$ROOT/stored', 'a') as file:
        file.write(''.join(event['tag'] + '\n' for event in events))

def save_load(jid, load, minions=None):
    _connect()

def get_load(jid):
    _connect()

def returner(load):
    _connect()
";

/// Runs a command of the binary that is installed, as an operator would.
pub(super) fn saltern(site: &Site, arguments: &[&str]) -> Ran {
    run(&mut installed_command(site, arguments))
}

/// Returns the document of an installed command that succeeds.
#[track_caller]
pub(super) fn document(site: &Site, arguments: &[&str]) -> Json {
    run(installed_command(site, arguments).arg("--json")).ok().json()
}

/// Returns a request as it goes down a connection.
pub(super) fn on_the_wire(envelope: &Map) -> Vec<u8> {
    zmtp::message(&[Vec::new(), msgpack::encode_map(envelope)]).to_vec()
}

pub(super) fn clear_envelope(load: Map) -> Map {
    map! { "enc" => "clear", "version" => 3, "load" => load }
}
