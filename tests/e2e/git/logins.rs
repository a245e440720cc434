//! Who is told the password of an http remote.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use saltern_common::crypto::base64;
use saltern_tests::{Master, Repository, Site};

use super::fetch;

const PASSWORD: &str = "s3cret %s $(id) 'é\\n";

/// Serves one repository under any path. The first step of the path says how:
///
/// - `open`: to anyone; `private`: only with the login.
/// - `moved`: by a redirect to `private`.
/// - `away`: by a redirect to `private` on another server.
/// - `lure`: asks for the login, and then redirects to another server.
struct Server {
    address: SocketAddr,
    /// Whether each request so far had a login.
    requests: Arc<Mutex<Vec<bool>>>,
}

impl Server {
    fn start(host: Ipv4Addr, repository: PathBuf, other: Option<SocketAddr>) -> Self {
        let listener = TcpListener::bind((host, 0)).unwrap();
        let address = listener.local_addr().unwrap();
        let requests = Arc::<Mutex<Vec<bool>>>::default();
        let seen = Arc::clone(&requests);
        thread::spawn(move || {
            for stream in listener.incoming() {
                answer(&stream.unwrap(), &repository, other.unwrap_or(address), &seen);
            }
        });
        Self { address, requests }
    }

    fn take_requests(&self) -> Vec<bool> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn answer(mut stream: &TcpStream, repository: &Path, other: SocketAddr, seen: &Mutex<Vec<bool>>) {
    let mut reader = BufReader::new(stream);
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { return };
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
    let mut body = vec![0; header("Content-Length: ").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body).unwrap();
    let login = header("Authorization: Basic ");
    seen.lock().unwrap().push(login.is_some());

    let is_known = login == Some(&base64(format!("salt:{PASSWORD}").as_bytes()));
    let (kind, rest) = path[1..].split_once('/').unwrap();
    let redirect = |to: String| (format!("301 Moved\r\nLocation: {to}/{rest}"), Vec::new());
    let served = |kind| format!("200 OK\r\nContent-Type: application/x-git-upload-pack-{kind}");
    let (status, content) = match kind {
        "private" | "lure" if !is_known => {
            ("401 Who\r\nWWW-Authenticate: Basic realm=\"git\"".into(), Vec::new())
        }
        "moved" => redirect("/private".into()),
        "away" | "lure" => redirect(format!("http://{other}/private")),
        _ if body.is_empty() => {
            let refs = upload_pack(repository, &["--advertise-refs"], &[]);
            (served("advertisement"), [&b"001e# service=git-upload-pack\n0000"[..], &refs].concat())
        }
        _ => (served("result"), upload_pack(repository, &[], &body)),
    };
    let length = content.len();
    let head =
        format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
    let _ = stream.write_all(&[head.as_bytes(), &content].concat());
}

fn upload_pack(repository: &Path, flags: &[&str], input: &[u8]) -> Vec<u8> {
    let mut git = Command::new("git");
    git.args(["upload-pack", "--stateless-rpc"]).args(flags).arg(repository);
    let mut child = git.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    child.wait_with_output().unwrap().stdout
}

#[test]
fn a_password_goes_only_to_the_remote_and_only_when_it_asks() {
    let site = Site::new("");
    site.lend(&["git"]);
    Repository::new(
        &site,
        "repo",
        &[("a", "one"), ("top.sls", "base: {'*': [b]}"), ("b.sls", "b: 2")],
    );
    let other = Server::start(Ipv4Addr::LOCALHOST, site.path("repo"), None);
    let server = Server::start(site.host, site.path("repo"), Some(other.address));
    site.write("home/.gitconfig", "[credential]\nhelper = store\n");
    let mut command = site.command(&["master"]);
    command.env("HOME", site.path("home")).env("GIT_TRACE", site.path("commands"));
    let master = Master::spawn(&site, &mut command).ready();
    let mut minion = master.minion("web1");

    let password = serde_json::json!(PASSWORD);
    let login = |role: &str| {
        format!("{role}_user: salt\n{role}_password: {password}\n{role}_insecure_auth: true\n")
    };
    let gitfs = |url: String| {
        format!("{}fileserver_backend: [gitfs]\ngitfs_remotes: ['{url}']", login("gitfs"))
    };
    let at = |path: &str| format!("http://{}/{path}", server.address);

    master.apply(&gitfs(at("open/r")));
    assert_eq!(fetch(&mut minion, "a"), "one");
    assert!(!server.take_requests().contains(&true), "it never asked");

    for url in [at("private/r"), at("moved/r"), format!("http://salt@{}/private/u", server.address)]
    {
        master.apply(&gitfs(url));
        assert_eq!(fetch(&mut minion, "a"), "one");
    }
    let pillar = format!("ext_pillar: [{{git: ['master {}']}}]", at("moved/p"));
    master.apply(&format!("{}{pillar}", login("git_pillar")));
    assert_eq!(minion.pillar(saltern_common::map! {}).field("b"), &2.into());

    for path in ["away/r", "lure/r"] {
        site.configure(&gitfs(at(path)));
        let refusal = site.saltern(&["reload"]).exits(1).says("cannot fetch");
        assert!(!format!("{}{}", refusal.out, refusal.err).contains("s3cret"));
        let requests = other.take_requests();
        assert!(!requests.is_empty() && !requests.contains(&true), "{path}: {requests:?}");
    }

    assert!(site.read("commands").contains("SALTERN_GIT_PASSWORD"), "the helper was traced");
    for file in ["commands", "home/.git-credentials", "log/master", "master.out"] {
        assert!(!site.read(file).contains("s3cret"), "{file}");
    }
}
