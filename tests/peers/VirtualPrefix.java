import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.region.DestinationInterceptor;
import org.apache.activemq.broker.region.virtual.VirtualDestination;
import org.apache.activemq.broker.region.virtual.VirtualDestinationInterceptor;
import org.apache.activemq.broker.region.virtual.VirtualTopic;

/** Runs ActiveMQ on loopback with another prefix for virtual topics. The arguments are a port and the prefix. */
public class VirtualPrefix {
    public static void main(String[] arguments) throws Exception {
        VirtualTopic topics = new VirtualTopic();
        topics.setName("VirtualTopic.>");
        topics.setPrefix(arguments[1]);
        VirtualDestinationInterceptor interceptor = new VirtualDestinationInterceptor();
        interceptor.setVirtualDestinations(new VirtualDestination[] {topics});

        BrokerService broker = new BrokerService();
        broker.setUseJmx(false);
        broker.setPersistent(false);
        broker.setDestinationInterceptors(new DestinationInterceptor[] {interceptor});
        broker.addConnector("stomp://127.0.0.1:" + arguments[0]);
        broker.start();
        broker.waitUntilStopped();
    }
}
