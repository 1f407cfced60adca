//! An HTTP proxy on loopback, which passes each exchange through a rule that a test can change.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

/// Gets a request and a way to ask the server. Without an answer the connection is closed, as it is
/// after one that is shorter than it says.
type Rule = Arc<dyn Fn(Message, &dyn Fn(&Message) -> Message) -> Option<Message> + Send + Sync>;

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub line: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

pub struct Proxy {
    pub address: String,
    shared: Arc<Shared>,
}

struct Shared {
    server: String,
    rule: Mutex<Rule>,
    requests: Mutex<Vec<String>>,
    bytes: AtomicUsize,
}

impl Message {
    pub fn answer(status: u16, body: &str) -> Self {
        let message =
            Self { line: format!("HTTP/1.1 {status} X"), headers: Vec::new(), body: body.into() };
        message.with("content-length", &body.len().to_string())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.retain(|(own, _)| own != name);
        self
    }

    pub fn with(self, name: &str, value: &str) -> Self {
        let mut message = self.without(name);
        message.headers.push((name.into(), value.into()));
        message
    }

    pub fn path(&self) -> &str {
        self.line.split(' ').nth(1).unwrap_or("")
    }

    fn len(&self) -> usize {
        self.header("content-length").map_or(0, |len| len.parse().unwrap())
    }

    fn read_head(input: &mut impl BufRead) -> io::Result<Self> {
        let mut lines = input.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let line = lines.next().ok_or(io::ErrorKind::UnexpectedEof)?;
        let header = |line: String| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()))
        };
        Ok(Self { line, headers: lines.filter_map(header).collect(), body: Vec::new() })
    }

    fn write(&self, mut out: &TcpStream) -> io::Result<()> {
        let headers: String =
            self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        out.write_all(&[format!("{}\r\n{headers}\r\n", self.line).as_bytes(), &self.body].concat())
    }
}

impl Proxy {
    pub fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let rule: Rule = Arc::new(|request, ask| Some(ask(&request)));
        let (requests, bytes) = Default::default();
        let shared =
            Arc::new(Shared { server: server.into(), rule: Mutex::new(rule), requests, bytes });
        let proxy =
            Self { address: listener.local_addr().unwrap().to_string(), shared: shared.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || shared.serve(&client));
            }
        });
        proxy
    }

    pub fn set(
        &self,
        rule: impl Fn(Message, &dyn Fn(&Message) -> Message) -> Option<Message> + Send + Sync + 'static,
    ) {
        *self.shared.rule.lock().unwrap() = Arc::new(rule);
    }

    pub fn behave(&self) {
        self.set(|request, ask| Some(ask(&request)));
    }

    /// Lets only `user:secret` in, with tokens that each last for `uses` requests. Counts the tokens.
    pub fn require_tokens(&self, uses: usize) -> Arc<AtomicUsize> {
        let challenge = format!(r#"Bearer realm="http://{}/token",service="test""#, self.address);
        let (issued, used) = (Arc::new(AtomicUsize::new(0)), Mutex::new(Vec::new()));
        let count = issued.clone();
        self.set(move |request, ask| {
            let (authorization, mut used) =
                (request.header("authorization").unwrap_or(""), used.lock().unwrap());
            if request.path().starts_with("/token") {
                let form = String::from_utf8_lossy(&request.body);
                if authorization != "Basic dXNlcjpzZWNyZXQ=" && !form.contains("password=secret") {
                    return Some(Message::answer(401, ""));
                }
                used.push(0);
                let number = issued.fetch_add(1, SeqCst);
                return Some(Message::answer(200, &format!(r#"{{"access_token": "{number}"}}"#)));
            }
            let number = authorization
                .strip_prefix("Bearer ")
                .and_then(|number| number.parse::<usize>().ok());
            match number.and_then(|number| used.get_mut(number)) {
                Some(used) if *used < uses => *used += 1,
                _ => return Some(Message::answer(401, "").with("www-authenticate", &challenge)),
            }
            drop(used);
            Some(ask(&request))
        });
        count
    }

    /// The first lines of the requests, and the bytes in the answers' bodies, since the last call.
    pub fn traffic(&self) -> (Vec<String>, usize) {
        (
            std::mem::take(&mut self.shared.requests.lock().unwrap()),
            self.shared.bytes.swap(0, SeqCst),
        )
    }
}

impl Shared {
    fn serve(&self, client: &TcpStream) -> io::Result<()> {
        client.set_nodelay(true)?;
        let mut input = BufReader::new(client);
        // That is how TLS starts.
        if input.fill_buf()?.first() == Some(&0x16) {
            return Message::answer(400, "").write(client);
        }
        loop {
            let mut request = Message::read_head(&mut input)?;
            self.requests.lock().unwrap().push(request.line.clone());
            if request.line.starts_with("CONNECT ") {
                return self.tunnel(client);
            }
            request.body.resize(request.len(), 0);
            input.read_exact(&mut request.body)?;
            let (is_head, rule) =
                (request.line.starts_with("HEAD "), self.rule.lock().unwrap().clone());
            let Some(mut answer) =
                rule(request, &|request| self.ask(request).unwrap_or(Message::answer(502, "")))
            else {
                return Ok(());
            };
            answer.body.truncate(if is_head { 0 } else { usize::MAX });
            self.bytes.fetch_add(answer.body.len(), SeqCst);
            answer.write(client)?;
            if !is_head && answer.body.len() < answer.len() {
                return Ok(());
            }
        }
    }

    fn ask(&self, request: &Message) -> io::Result<Message> {
        let server = TcpStream::connect(&self.server)?;
        // HTTP/1.0 has no chunks.
        Message { line: request.line.replace("HTTP/1.1", "HTTP/1.0"), ..request.clone() }
            .write(&server)?;
        let mut input = BufReader::new(server);
        let mut answer = Message::read_head(&mut input)?.without("connection");
        input.read_to_end(&mut answer.body)?;
        answer.line = answer.line.replace("HTTP/1.0", "HTTP/1.1");
        let len = answer.len().max(answer.body.len());
        Ok(answer.with("content-length", &len.to_string()))
    }

    /// Whatever host is asked for, it leads to the one server.
    fn tunnel(&self, client: &TcpStream) -> io::Result<()> {
        let server = TcpStream::connect(&self.server)?;
        Message { line: "HTTP/1.1 200 OK".into(), ..Message::default() }.write(client)?;
        let carry = |mut from: &TcpStream, mut to: &TcpStream| {
            io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write))
        };
        thread::scope(|scope| {
            scope.spawn(|| carry(client, &server));
            carry(&server, client)
        })
    }
}
