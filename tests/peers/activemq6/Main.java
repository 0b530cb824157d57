import java.io.File;
import org.apache.activemq.broker.BrokerPlugin;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.plugin.StatisticsBrokerPlugin;

/** Runs ActiveMQ 6 on loopback, for STOMP and JMS clients. The arguments are a port and a folder for its data. */
public class Main {
    public static void main(String[] arguments) throws Exception {
        BrokerService broker = new BrokerService();
        broker.setBrokerName("peer");
        broker.setUseJmx(false);
        broker.setSchedulerSupport(true);
        broker.setDataDirectoryFile(new File(arguments[1]));
        broker.setPlugins(new BrokerPlugin[] {new StatisticsBrokerPlugin()});
        broker.addConnector("auto://127.0.0.1:" + arguments[0]);
        broker.start();
        broker.waitUntilStopped();
    }
}
