import java.io.Serializable;
import java.net.URL;
import javax.jms.*;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.ActiveMQSession;

/**
 * Sends ActiveMQ the kinds of message that no STOMP client can. The arguments are a URL, a destination, a delay
 * in ms, and one word for each message. Each message has its word in the header "kind".
 */
public class JmsProducer {
    /** The broker does not have this class. */
    static class Invoice implements Serializable {}

    public static void main(String[] arguments) throws Exception {
        Connection connection = new ActiveMQConnectionFactory(arguments[0]).createConnection();
        ActiveMQSession session = (ActiveMQSession) connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        String name = arguments[1].replaceFirst("^/(queue|topic)/", "");
        Destination destination =
            arguments[1].startsWith("/topic/") ? session.createTopic(name) : session.createQueue(name);
        MessageProducer producer = session.createProducer(destination);
        long delay = Long.parseLong(arguments[2]);
        for (int place = 3; place < arguments.length; place++) {
            Message message = create(session, arguments[place]);
            message.setStringProperty("kind", arguments[place]);
            if (delay > 0) {
                message.setLongProperty("AMQ_SCHEDULED_DELAY", delay);
            }
            producer.send(message);
        }
        connection.close();
    }

    static Message create(ActiveMQSession session, String kind) throws Exception {
        switch (kind) {
            case "stream":
                StreamMessage stream = session.createStreamMessage();
                stream.writeString("hay");
                return stream;
            case "blob":
                return session.createBlobMessage(new URL("file:/hay"));
            case "map":
                MapMessage map = session.createMapMessage();
                map.setString("hay", "dry");
                return map;
            case "wide":
                MapMessage wide = session.createMapMessage();
                for (int number = 0; number < 9; number++) {
                    wide.setInt("bale" + number, number);
                }
                return wide;
            case "binary":
                BytesMessage binary = session.createBytesMessage();
                binary.writeInt(7);
                return binary;
            case "object":
                return session.createObjectMessage("hay");
            case "unknown":
                return session.createObjectMessage(new Invoice());
            case "empty":
                return session.createTextMessage("");
            case "bytes":
                return session.createBytesMessage();
            default:
                return session.createTextMessage(kind);
        }
    }
}
