//! What the steps that no master can leave out cost by themselves, in milliseconds of CPU.

use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::thread;

use nix::time::ClockId;
use saltern_common::crypto::HashType;
use saltern_common::{Jid, MinionId, Series, map};
use saltern_config::Loaded;
use saltern_render::Request;
use saltern_store::{JobCache, MinionData};
use saltern_tests::block_on;
use saltern_worker::compile_pillar;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::JoinSet;

use crate::contender::Contender;
use crate::costs::{AT_ONCE, MINIONS};
use crate::measure::milliseconds;

pub(crate) const NAMES: [&str; 6] = [
    "a private RSA operation",
    "a public RSA operation",
    "a bare relay to a worker and back",
    "replacing a minion's cached data",
    "storing a return",
    "reading and rendering a pillar",
];

/// A message of about the size of a sealed request.
type Message = [u8; 512];

/// Returns the figures in the order of [`NAMES`].
pub(crate) fn measure() -> [f64; 6] {
    let [private, public] = rsa();
    let [cached, stored] = disk();
    [private, public, relay(), cached, stored, rendering()]
}

fn cpu_of_thread(work: impl FnOnce()) -> f64 {
    let used = || milliseconds(ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap().into());
    let before = used();
    work();
    used() - before
}

/// Returns the cost of a private operation, and of a public one.
fn rsa() -> [f64; 2] {
    let speed = Command::new("openssl").args(["speed", "-mr", "-seconds", "1", "rsa2048"]).output();
    let output = String::from_utf8(speed.expect("the `openssl` command").stdout).unwrap();
    let line = output.lines().find_map(|line| line.strip_prefix("+F2:")).unwrap();
    [2, 3].map(|field| 1000.0 / line.split(':').nth(field).unwrap().parse::<f64>().unwrap())
}

/// Returns the cost of replacing a minion's cached data, and of storing a return.
fn disk() -> [f64; 2] {
    let dir = tempfile::tempdir_in("/tmp").unwrap();
    let jid = Jid::parse("1").unwrap();
    let data = MinionData::new(dir.path(), Series::V3006);
    let jobs = JobCache::new(dir.path(), HashType::Sha256);
    let each = |step: &dyn Fn(&MinionId)| {
        let ids = (0..MINIONS).map(|number| MinionId::parse(&format!("m{number}")).unwrap());
        let cpu = cpu_of_thread(|| {
            for id in ids {
                step(&id);
            }
        });
        cpu / MINIONS as f64
    };
    let cache =
        |edition: u32| each(&|id| data.save(id, &map! { "edition" => edition }, &map! {}).unwrap());
    cache(0);
    [cache(1), each(&|id| jobs.save_return(&jid, id, &map! { "return" => true }).unwrap())]
}

/// This runs in a tight loop, so its caches are warmer than a worker's.
fn rendering() -> f64 {
    let site = Contender::Saltern.site("");
    let loaded = Loaded::read(&site.path("etc")).unwrap();
    let render = |number: u32| {
        let minion = &MinionId::parse(&format!("m{number}")).unwrap();
        let grains = &map! { "id" => minion, "number" => number }.into();
        let overrides = &map! {};
        let request = Request { minion, grains, saltenv: None, pillarenv: None, overrides };
        assert_eq!(compile_pillar(&loaded.config, &loaded.resolved, &request).pillar.len(), 3);
    };
    let cpu = cpu_of_thread(|| {
        for number in 0..MINIONS as u32 {
            render(number);
        }
    });
    cpu / MINIONS as f64
}

/// One thread passes messages from TCP to another, which sends them back unread.
fn relay() -> f64 {
    const EACH: usize = 500;
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut clients = Vec::new();
    let mut fronts = Vec::new();
    let mut backs = Vec::new();
    for _ in 0..AT_ONCE {
        let client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let server = listener.accept().unwrap().0;
        let (near, far) = UnixStream::pair().unwrap();
        for stream in [&client, &server] {
            stream.set_nonblocking(true).unwrap();
        }
        for stream in [&near, &far] {
            stream.set_nonblocking(true).unwrap();
        }
        clients.push(async move {
            let mut client = tokio::net::TcpStream::from_std(client).unwrap();
            for _ in 0..EACH {
                exchange(&mut client, &mut [0; _]).await;
            }
        });
        fronts.push(async move {
            let mut server = tokio::net::TcpStream::from_std(server).unwrap();
            let mut near = tokio::net::UnixStream::from_std(near).unwrap();
            let mut message = [0; _];
            while server.read_exact(&mut message).await.is_ok() {
                exchange(&mut near, &mut message).await;
                server.write_all(&message).await.unwrap();
            }
        });
        backs.push(async move {
            let mut far = tokio::net::UnixStream::from_std(far).unwrap();
            let (mut from, mut to) = far.split();
            tokio::io::copy(&mut from, &mut to).await.unwrap();
        });
    }
    let threads = [on_own_thread(fronts), on_own_thread(backs)];
    block_on(async { clients.into_iter().collect::<JoinSet<_>>().join_all().await });
    threads.map(|thread| thread.join().unwrap()).iter().sum::<f64>() / (EACH * AT_ONCE) as f64
}

async fn exchange(stream: &mut (impl AsyncRead + AsyncWrite + Unpin), message: &mut Message) {
    stream.write_all(message).await.unwrap();
    stream.read_exact(message).await.unwrap();
}

fn on_own_thread(tasks: Vec<impl Future<Output = ()> + Send + 'static>) -> thread::JoinHandle<f64> {
    thread::spawn(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        let all = async { tasks.into_iter().collect::<JoinSet<_>>().join_all().await };
        cpu_of_thread(|| drop(runtime.block_on(all)))
    })
}
