//! The messages that we use of containerd's `services/snapshots/v1/snapshots.proto` and `types/mount.proto`,
//! and of Kubernetes' `runtime/v1/api.proto`.

use std::collections::BTreeMap;

use prost::Message;

pub type Labels = BTreeMap<String, String>;

/// Also that of `View`. Those that name only a snapshot are its first fields.
#[derive(Message)]
pub struct PrepareRequest {
    #[prost(string, tag = "2")]
    pub key: String,
    #[prost(string, tag = "3")]
    pub parent: String,
    #[prost(btree_map = "string, string", tag = "4")]
    pub labels: Labels,
}

#[derive(Message)]
pub struct CommitRequest {
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub key: String,
    #[prost(btree_map = "string, string", tag = "4")]
    pub labels: Labels,
}

#[derive(Message)]
pub struct UpdateRequest {
    #[prost(message, required, tag = "2")]
    pub info: Info,
    #[prost(message, required, tag = "3")]
    pub mask: FieldMask,
}

#[derive(Message)]
pub struct FieldMask {
    #[prost(string, repeated, tag = "1")]
    pub paths: Vec<String>,
}

#[derive(Message)]
pub struct Info {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub parent: String,
    #[prost(int32, tag = "3")]
    pub kind: i32,
    #[prost(message, required, tag = "4")]
    pub created: Timestamp,
    #[prost(message, required, tag = "5")]
    pub updated: Timestamp,
    #[prost(btree_map = "string, string", tag = "6")]
    pub labels: Labels,
}

#[derive(Message)]
pub struct Timestamp {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
    #[prost(int32, tag = "2")]
    pub nanos: i32,
}

/// With one item, this is also the answer to `Stat` and `Update`.
#[derive(Message)]
pub struct Infos {
    #[prost(message, repeated, tag = "1")]
    pub infos: Vec<Info>,
}

#[derive(Message)]
pub struct Mounts {
    #[prost(message, repeated, tag = "1")]
    pub mounts: Vec<Mount>,
}

#[derive(Message)]
pub struct Mount {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "2")]
    pub source: String,
    #[prost(string, repeated, tag = "4")]
    pub options: Vec<String>,
}

#[derive(Message)]
pub struct Usage {
    #[prost(int64, tag = "1")]
    pub size: i64,
    #[prost(int64, tag = "2")]
    pub inodes: i64,
}

#[derive(Message)]
pub struct PullImageRequest {
    #[prost(message, required, tag = "1")]
    pub image: ImageSpec,
    #[prost(message, required, tag = "2")]
    pub auth: AuthConfig,
}

#[derive(Message)]
pub struct ImageSpec {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Message)]
pub struct AuthConfig {
    #[prost(string, tag = "1")]
    pub username: String,
    #[prost(string, tag = "2")]
    pub password: String,
    #[prost(string, tag = "3")]
    pub auth: String,
    #[prost(string, tag = "5")]
    pub identity_token: String,
    #[prost(string, tag = "6")]
    pub registry_token: String,
}
