//! gRPC, as far as one service and one relay need it.

use std::path::Path;

use bytes::{BufMut, Bytes, BytesMut};
use h2::RecvStream;
use h2::server::SendResponse;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::request::Parts;
use ureq::http::{HeaderMap, HeaderValue, Request, Response};

use crate::Error;

const MAX_REQUEST: usize = 16 << 20;
/// A flag for compression, and the length.
const PREFIX: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    Ok = 0,
    Unknown = 2,
    InvalidArgument = 3,
    NotFound = 5,
    AlreadyExists = 6,
    FailedPrecondition = 9,
    Unimplemented = 12,
    Unavailable = 14,
}

#[derive(Debug)]
pub struct Status(pub Code, pub String);

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        Self(Code::Unknown, error.to_string())
    }
}

/// The whole body of a call that has one message.
pub async fn receive(body: &mut RecvStream) -> Option<Bytes> {
    let mut all = BytesMut::new();
    while let Some(data) = body.data().await {
        let data = data.ok().filter(|data| all.len() + data.len() <= MAX_REQUEST)?;
        body.flow_control().release_capacity(data.len()).ok()?;
        all.put(data);
    }
    Some(all.freeze())
}

pub fn decode<M: prost::Message + Default>(body: &[u8]) -> Result<M, Status> {
    let plain = body.get(PREFIX..).filter(|_| body[0] == 0);
    let message = plain.and_then(|message| M::decode(message).ok());
    message.ok_or(Status(Code::InvalidArgument, "the request is malformed or compressed".into()))
}

pub fn encode(message: &impl prost::Message) -> Bytes {
    let message = message.encode_to_vec();
    [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat().into()
}

pub fn answer(
    mut respond: SendResponse<Bytes>,
    outcome: Result<Vec<Bytes>, Status>,
) -> Result<(), h2::Error> {
    let head = Response::builder().header("content-type", "application/grpc").body(());
    let mut stream = respond.send_response(head.expect("it is constant"), false)?;
    let (messages, Status(code, text)) = match outcome {
        Ok(messages) => (messages, Status(Code::Ok, String::new())),
        Err(status) => (Vec::new(), status),
    };
    messages.into_iter().try_for_each(|message| stream.send_data(message, false))?;
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", (code as u16).into());
    let text = utf8_percent_encode(&text, NON_ALPHANUMERIC).to_string();
    trailers.insert("grpc-message", HeaderValue::from_str(&text).expect("it is ASCII"));
    stream.send_trailers(trailers)
}

/// Passes a call on to the server at `socket`, and says whether it has succeeded there.
pub async fn relay(
    socket: &Path,
    head: Parts,
    body: Bytes,
    mut respond: SendResponse<Bytes>,
) -> Result<bool, h2::Error> {
    let connection = match tokio::net::UnixStream::connect(socket).await {
        Ok(connection) => connection,
        Err(error) => {
            let status = Status(
                Code::Unavailable,
                format!("cannot reach containerd at {socket:?}: {error}"),
            );
            return answer(respond, Err(status)).map(|()| false);
        }
    };
    let (client, connection) = h2::client::handshake(connection).await?;
    tokio::spawn(connection);
    let (response, mut request) =
        client.ready().await?.send_request(Request::from_parts(head, ()), false)?;
    request.send_data(body, true)?;
    let response = tokio::select! {
        response = response => response?,
        // Dropping our call cancels it, as the caller has.
        _ = std::future::poll_fn(|context| respond.poll_reset(context)) => return Ok(false),
    };
    let (head, mut body) = response.into_parts();
    let mut stream = respond.send_response(Response::from_parts(head, ()), body.is_end_stream())?;
    while let Some(data) = body.data().await.transpose()? {
        body.flow_control().release_capacity(data.len())?;
        stream.send_data(data, false)?;
    }
    let Some(trailers) = body.trailers().await? else { return Ok(false) };
    let has_succeeded = trailers.get("grpc-status").is_some_and(|status| status == "0");
    stream.send_trailers(trailers).map(|()| has_succeeded)
}
