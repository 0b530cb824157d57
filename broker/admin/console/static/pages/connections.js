import { connectionList } from "../connection-list.js";
import { empty, heading } from "../widgets.js";

export function connectionsPage(visit) {
  return [
    heading("Connections", "Clients of every node. An admin sees them all, and other users see their own."),
    connectionList(visit, empty("Nobody is connected", "STOMP clients appear here once they have sent CONNECT.")),
  ];
}
