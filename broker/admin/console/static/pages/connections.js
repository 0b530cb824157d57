import { connectionList } from "../connection-list.js";
import { bySearch } from "../listing.js";
import { user } from "../session.js";
import { empty, heading } from "../widgets.js";

export function connectionsPage(visit) {
  const nobody = user.monitor ? "Nobody is connected" : `Nobody is connected as ${user.name}`;
  return [
    heading("Connections", user.monitor ? "Clients of every node." : "You may see only your own."),
    connectionList(visit, {
      noun: "connections",
      filter: bySearch("client id, address, user or destination"),
      nothing: () => empty(nobody, "STOMP clients appear here once they have sent CONNECT."),
    }),
  ];
}
