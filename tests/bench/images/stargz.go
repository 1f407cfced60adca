// Serves stargz-snapshotter with its default settings. Debian has it as a library, but not its daemon.
//
//	stargz SOCKET DIRECTORY
package main

import (
	"context"
	"log"
	"net"
	"net/http"
	"os"

	api "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/contrib/snapshotservice"
	"github.com/containerd/stargz-snapshotter/fs"
	"github.com/containerd/stargz-snapshotter/fs/config"
	"github.com/containerd/stargz-snapshotter/fs/layer"
	"github.com/containerd/stargz-snapshotter/snapshot"
	"google.golang.org/grpc"
)

func main() {
	// The library needs a transport that is set. This one keeps its connections.
	http.DefaultClient.Transport = &http.Transport{MaxIdleConnsPerHost: 32}
	layers, err := fs.NewFilesystem(os.Args[2]+"/layers", config.Config{}, fs.WithOverlayOpaqueType(layer.OverlayOpaqueTrusted))
	if err != nil {
		log.Fatal(err)
	}
	snapshotter, err := snapshot.NewSnapshotter(context.Background(), os.Args[2]+"/snapshots", layers, snapshot.AsynchronousRemove)
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("unix", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	api.RegisterSnapshotsServer(server, snapshotservice.FromSnapshotter(snapshotter))
	log.Fatal(server.Serve(listener))
}
