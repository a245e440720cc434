//! Returns of 5 MB, all at once, on a disk that takes 1.2 s to write each.

use std::io;
use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use saltern_common::zmtp::{self, Decoder, Incoming, SocketType};
use saltern_common::{Jid, map};
use saltern_store::JobCache;
use saltern_tests::{repository, run as run_command};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::highstate::count_until;
use super::{contenders, scales, site};
use crate::contender::Contender;
use crate::measure::peak_memory_of;

const RETURNS: usize = 150;
const RETURN_BYTES: usize = 5_000_000;
const TRIES: usize = 3;
/// Real minions each have a kernel of their own. These share the master's, and with the usual
/// buffers would use up its memory for TCP.
const SEND_BUFFER_BYTES: u32 = 64 << 10;
const READ_BYTES: usize = 16 << 10;

/// Sends a request as a stock minion does, and returns whether any try was answered in time.
pub(super) async fn send_with_retries(
    address: SocketAddr,
    message: &[u8],
    patience: Duration,
) -> bool {
    for _ in 0..TRIES {
        if let Ok(Ok(())) = timeout(patience, exchange(address, message)).await {
            return true;
        }
    }
    false
}

async fn exchange(address: SocketAddr, message: &[u8]) -> io::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.set_send_buffer_size(SEND_BUFFER_BYTES)?;
    let mut stream = socket.connect(address).await?;
    stream.set_nodelay(true)?;
    stream.write_all(&zmtp::handshake(SocketType::Req)).await?;

    let mut decoder = Decoder::new(SocketType::Req);
    let mut unread = BytesMut::new();
    loop {
        match decoder.decode(&mut unread).unwrap() {
            Some(Incoming::Ready) => stream.write_all(message).await?,
            Some(Incoming::Message(_)) => return Ok(()),
            Some(_) => {}
            None => {
                unread.reserve(READ_BYTES);
                if stream.read_buf(&mut unread).await? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
        }
    }
}

/// Runs these clients to their end, and returns how many succeeded.
pub(super) fn count_successes<Client>(clients: impl Iterator<Item = Client>) -> usize
where
    Client: Future<Output = bool> + Send + 'static,
{
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let outcomes = runtime.block_on(async { clients.collect::<JoinSet<_>>().join_all().await });
    outcomes.into_iter().filter(|has_succeeded| *has_succeeded).count()
}

fn measure(contender: Contender, returns: usize, slow_dir: &str) {
    let site = site::of(contender, "");
    let source = repository().join("tests/benches/real/slow_disk.c");
    run_command(
        Command::new("cc").args(["-shared", "-fPIC", "-o"]).arg(site.path("slow.so")).arg(source),
    )
    .ok();
    let variables =
        [("LD_PRELOAD", site.expand("$ROOT/slow.so")), ("SLOW_DIR", site.expand(slow_dir))];
    let master = contender.start_with(&site, &variables);

    let addresses = site::addresses(&site);
    let cache = JobCache::new(&addresses.cachedir, addresses.hash_type);
    let jid = Jid::parse("20300101000000000000").unwrap();
    cache.save_job(&jid, &map! { "fun" => "state.apply" }, &[], true).unwrap();
    let result = "x".repeat(RETURN_BYTES);
    let messages = Vec::from_iter((0..returns).map(|number| {
        let fields = map! { "return" => &result, "jid" => jid.as_str(), "fun" => "state.apply" };
        site::minion(&site, &format!("m{number}")).message("_return", fields)
    }));

    let began = Instant::now();
    let address = site.request_address();
    let (peak, (answered, stored)) = peak_memory_of(master.pid(), || {
        let clients = messages.into_iter().zip(0..).map(|(message, number)| async move {
            send_with_retries(address, &message, Duration::from_secs(5 + number % 6)).await
        });
        let answered = count_successes(clients);
        (answered, count_until(returns, || cache.returned(&jid).unwrap().len()))
    });
    let shed = master.output().matches("which is lost").count();
    println!(
        "  {:<10} {stored} stored in {:.0?}, {answered} acknowledged, peak {peak:.0} MiB, \
        {shed} log lines about shed tries",
        contender.name(),
        began.elapsed()
    );
}

pub(crate) fn run() {
    for scale in scales() {
        println!("{} returns, and a slow job cache", RETURNS * scale);
        for contender in contenders(scale) {
            measure(*contender, RETURNS * scale, "$ROOT/cache/jobs");
        }
        if scale == 1 {
            println!("the same, where the spool is as slow");
            measure(Contender::Saltern, RETURNS, "$ROOT/cache");
        }
    }
}
